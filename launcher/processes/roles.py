"""Runs one role in this process.

Each server is imported late, so that only nodes load torch, and only once they are placed.
"""

import dataclasses
import logging
import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from decode_node.settings import DecodeSettings
from engine.devices.choice import choose_device
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.host.signals import Hangups
from kvrelay.internal.net.membership import check_listening
from kvrelay.internal.node.base import Node
from kvrelay.internal.node.process import run_until_signalled
from kvrelay.internal.paths import user_path
from kvrelay.internal.telemetry.traces import export_traces
from launcher.arguments.configuration import Configuration
from launcher.logs import log_as
from launcher.placement.core_claim import CoreClaim
from launcher.placement.nodes import Placement, place_node, process_affinity
from launcher.placement.topology import read_topology
from launcher.processes.ranks import check_ranks, start_ranks
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings

log = logging.getLogger(__name__)

S = TypeVar("S", PrefillSettings, DecodeSettings)


def run_prefill(settings: PrefillSettings) -> None:
    """Run a prefill node, which computes prompts and streams their KV."""
    _prepare_node("prefill", settings)
    check_ranks(settings)
    settings, claim = _take_cores("prefill", settings)
    settings, followers = start_ranks(f"prefill:{settings.port}", settings)
    export_traces(settings.otlp_traces_endpoint, "prefill")
    from prefill_node.server import load

    _serve(load(settings, followers), settings.port, claim)


def run_decode(settings: DecodeSettings) -> None:
    """Run a decode node, which generates tokens."""
    _prepare_node("decode", settings)
    if settings.device in ("auto", "cpu"):  # a GPU that is named is tried as it is opened
        settings = dataclasses.replace(settings, device=choose_device(settings).device)
    check_ranks(settings)
    claim = None
    if settings.device == "cpu":
        settings, claim = _take_cores("decode", settings)
    elif settings.cpus:  # a GPU's node claims no cores, and needs none of its own
        os.sched_setaffinity(0, place_node(read_topology(), settings.cpus).cpus)
    settings, followers = start_ranks(f"decode:{settings.port}", settings)
    export_traces(settings.otlp_traces_endpoint, "decode")
    from decode_node.server import load

    _serve(load(settings, followers), settings.port, claim)


def run_router(configuration: Configuration[RouterSettings]) -> None:
    """Run a router, which serves the API in front of the nodes. MODEL may be several."""
    settings = configuration.shared
    log_as(f"router:{settings.port}", settings)
    export_traces(settings.otlp_traces_endpoint, "router")
    hangups = Hangups()  # before the slow imports
    from router import server

    if settings.supervised:
        server.run_supervised()
    else:
        server.run(_routers(configuration), hangups, lambda: _routers(configuration.read_again()))


def _routers(configuration: Configuration[RouterSettings]) -> list[RouterSettings]:
    return [model["router"] for model in configuration.models]


def _prepare_node(role: str, settings: PrefillSettings | DecodeSettings) -> None:
    log_as(f"{role}:{settings.port}", settings)
    Hangups()  # a node has nothing to reload, and must outlive a SIGHUP to its router's group
    check_listening(settings, settings.port)
    # NumPy's OpenBLAS would start a thread per CPU at import, beside the engine's own.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


def _serve(node: Node, port: int, claim: CoreClaim | None) -> None:
    from engine.backends.cpu._native import set_hang_timer
    from launcher.processes.cache_watch import exit_when_weights_change

    exit_when_weights_change()
    if claim:
        claim.follow(node.compute.move_to)
    if node.settings.supervised:
        threading.Thread(target=_follow_serve, args=[node], daemon=True).start()
    run_until_signalled(node, node.settings.host, port, set_hang_timer)


def _follow_serve(node: Node) -> None:
    """Takes each new share of the cores, as `serve` loads and unloads other models."""
    with Connection(os.dup(sys.stdin.fileno())) as link, suppress(EOFError, ConnectionError):
        while True:
            node.compute.move_to(link.recv())


def _take_cores(role: str, settings: S) -> tuple[S, CoreClaim | None]:
    """Moves this process to its CPUs, before it has threads or has touched much memory."""
    topology = read_topology()
    claim = None
    alone = place_node(topology, settings.cpus, settings.tensor_parallel_size)
    pin_threads = settings.pin_threads and alone.pin_threads
    placement = Placement(alone.cpus, settings.borrow_cpus or CpuList(), pin_threads)
    decided: dict[str, Any] = {}
    if settings.claims_dir and pin_threads:  # under a quota, no core is a node's own
        claim = CoreClaim(settings.claims_dir, role, topology, settings.cpus)
        placement = claim.placement
        marks = user_path(settings.claims_dir) / "core-marks"
        with suppress(OSError):  # on a full disk, of which the claim has warned
            marks.touch()
        decided = {"core_marks": str(marks) if marks.exists() else None}
    os.sched_setaffinity(0, process_affinity(topology, placement))
    log.info(_describe(placement))
    return dataclasses.replace(settings, **dataclasses.asdict(placement), **decided), claim


def _describe(placement: Placement) -> str:
    own = placement.cpus
    borrowed = placement.borrow_cpus
    if not placement.pin_threads:
        more = f", and {len(borrowed)} more while other nodes idle" if borrowed else ""
        return f"Threads: {len(own)}{more}, unpinned because of the CPU quota"
    return f"CPUs: {own}" + (f", and {borrowed} while other nodes idle" if borrowed else "")
