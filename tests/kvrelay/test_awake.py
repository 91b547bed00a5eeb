"""Deadlines under a pause. To an event loop, a blocking sleep is one."""

import asyncio
import signal
import subprocess
import sys
import time

import pytest

from kvrelay.internal.host import awake
from kvrelay.internal.host.signals import wait_until


async def test_a_timeout_runs_only_while_its_process_does():
    survived = False
    with pytest.raises(TimeoutError):
        async with awake.timeout(1.1):
            time.sleep(1.2)  # noqa: ASYNC251
            await asyncio.sleep(0.01)
            survived = True
            await asyncio.sleep(60)
    assert survived


async def test_a_timeout_that_was_met_does_not_fire():
    async with awake.timeout(0.01):
        pass
    async with awake.timeout(None):
        await asyncio.sleep(0.05)


async def test_a_drain_keeps_its_time_through_a_pause():
    draining = asyncio.create_task(wait_until(lambda: False, 1.1))
    await asyncio.sleep(0)
    time.sleep(1.2)  # noqa: ASYNC251
    await asyncio.sleep(0.01)
    assert not draining.done()
    await draining


def test_a_child_is_killed_at_its_timeout_and_else_gives_all_its_output():
    child = awake.run_process(["sh", "-c", "echo a; sleep 0.4; echo b; echo c >&2; exit 3"], 60)
    assert (child.returncode, child.stdout, child.stderr) == (3, "a\nb\n", "c\n")
    with pytest.raises(subprocess.TimeoutExpired):
        awake.run_process(["sleep", "600"], 0.1)


HANGS_WITH_THE_GIL = """
import asyncio, ctypes, types
from engine.backends.cpu._native import set_hang_timer
from kvrelay.internal.node import process

async def main():
    process._FATAL_SECONDS = 2
    node = types.SimpleNamespace(watchdog=types.SimpleNamespace(stuck=False))
    alive = asyncio.create_task(process._die_if_hung(node, set_hang_timer))
    await asyncio.sleep(0)
    print(flush=True)
    input()
    await asyncio.sleep(0.2)
    print("survived", flush=True)
    ctypes.PyDLL(None).sleep(60)

asyncio.run(main())
"""


def test_a_node_outlives_a_pause_and_ends_with_its_stacks_when_it_hangs():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HANGS_WITH_THE_GIL], text=True, **pipes) as node:
        node.stdout.readline()
        node.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        node.send_signal(signal.SIGCONT)
        output, stacks = node.communicate("\n")
    assert (node.returncode, output) == (1, "survived\n")
    assert "in main" in stacks
