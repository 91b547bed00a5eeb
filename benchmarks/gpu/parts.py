"""Runs each part in a process of its own, which gives back the card's memory when it ends."""

import contextlib
import importlib
import multiprocessing
import time
import traceback
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

import psutil

from benchmarks.gpu.setup import Row, Setup

# The parts of a wave start together. The last may load meanwhile, and times nothing until the
# others have ended. They time nothing at all.
_WAVES = (("bandwidth",), ("amx",), ("chain",), ("tests", "agreement", "gaps"))
PARTS = [name for wave in _WAVES for name in wave]
_SPAWN = multiprocessing.get_context("spawn")


def run_parts(names: Collection[str], setup: Setup, deadline: float) -> Iterator[Row]:
    """A part that fails or runs out of time gives a row that says so, and the others go on."""
    for wave in _WAVES:
        yield from _run_wave([name for name in wave if name in names], setup, deadline)


def _run_wave(names: list[str], setup: Setup, deadline: float) -> Iterator[Row]:
    alone, started = _SPAWN.Event(), time.monotonic()
    running: dict[Connection, BaseProcess] = {}
    try:
        for name in names:
            rows, sender = _SPAWN.Pipe(duplex=False)
            arguments = (name, setup._replace(alone=alone), sender)
            running[rows] = _SPAWN.Process(target=_run_part, args=arguments, name=name)
            running[rows].start()
            sender.close()
        while running and (left := deadline - time.monotonic()) > 0:
            if len(running) == 1:
                alone.set()
            for rows in cast(list[Connection], wait(list(running), left)):
                try:
                    yield {"part": running[rows].name, **rows.recv()}
                except EOFError:
                    yield _outcome(running.pop(rows), time.monotonic() - started)
        for process in running.values():
            yield {"part": process.name, "what": f"{process.name} ends in time", "met": False}
    finally:
        for process in running.values():
            _kill_with_children(process)


def _run_part(name: str, setup: Setup, rows: Connection) -> None:
    try:
        for row in importlib.import_module(f"benchmarks.gpu.{name}").measure(setup):
            rows.send(row)
    except Exception:
        rows.send({"what": f"{name} runs", "met": False, "error": traceback.format_exc()})


def _outcome(process: BaseProcess, seconds: float) -> Row:
    process.join()
    row: Row = {"part": process.name, "what": f"{process.name} has ended", "s": seconds}
    return row | {"status": process.exitcode, "met": False} if process.exitcode else row


def _kill_with_children(process: BaseProcess) -> None:
    parent = psutil.Process(process.pid)
    for each in (*parent.children(recursive=True), parent):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
