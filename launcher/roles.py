"""Runs one role in this process.

Each server is imported late, so that only nodes load torch, and only once they are placed.
"""

import dataclasses
import logging
import os
from typing import TypeVar

from decode_node.settings import DecodeSettings
from engine.settings import EngineSettings
from kvrelay.internal.cpus import CpuList
from launcher.logs import log_as
from launcher.placement import Placement, place_node, process_affinity
from launcher.topology import read_topology
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings

log = logging.getLogger(__name__)

S = TypeVar("S", bound=EngineSettings)


def run_prefill(settings: PrefillSettings) -> None:
    """Run a prefill node, which computes prompts and streams their KV."""
    log_as(f"prefill:{settings.port}")
    settings = _take_cores(settings)
    from prefill_node.server import run

    run(settings)


def run_decode(settings: DecodeSettings) -> None:
    """Run a decode node, which generates tokens."""
    log_as(f"decode:{settings.port}")
    settings = _take_cores(settings)
    from decode_node.server import run

    run(settings)


def run_router(settings: RouterSettings) -> None:
    """Run a router, which serves the API in front of the nodes."""
    log_as(f"router:{settings.port}")
    from router.server import run

    run(settings)


def _take_cores(settings: S) -> S:
    """Moves this process to its CPUs, before it has threads or has touched much memory."""
    topology = read_topology()
    alone = place_node(topology, settings.cpus)
    pin_threads = settings.pin_threads and alone.pin_threads
    placement = Placement(alone.cpus, settings.borrow_cpus or CpuList(), pin_threads)
    os.sched_setaffinity(0, process_affinity(topology, placement))
    # NumPy's OpenBLAS would start a thread per CPU at import, beside the engine's own.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    log.info(_describe(placement))
    return dataclasses.replace(settings, cpus=placement.cpus, pin_threads=pin_threads)


def _describe(placement: Placement) -> str:
    own, borrowed = placement.cpus, placement.borrow_cpus
    if not placement.pin_threads:
        more = f", and {len(borrowed)} more while other nodes idle" if borrowed else ""
        return f"Threads: {len(own)}{more}, unpinned because of the CPU quota"
    return f"CPUs: {own}" + (f", and {borrowed} while other nodes idle" if borrowed else "")
