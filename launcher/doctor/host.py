"""The system, its CPU, and where `serve` would put nodes."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.units import format_size
from launcher.doctor.report import Row
from launcher.placement.nodes import MeshPlacement
from launcher.placement.topology import Topology

_FEATURES = (
    *("avx2", "fma", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16"),
    *("amx_tile", "amx_bf16", "amx_int8"),
    *("asimd", "asimddp", "bf16", "i8mm", "sve"),
)
# Named one by one, since any other variable may hold a secret.
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "TRITON_INTERPRET"),
    *("OMP_NUM_THREADS", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
)


def describe_system() -> Iterator[Row]:
    distribution = "Linux"
    with contextlib.suppress(OSError):
        distribution = platform.freedesktop_os_release()["PRETTY_NAME"]
    yield Row("System", f"{distribution}, kernel {platform.release()}, {platform.machine()}")
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield Row("Memory", f"{format_size(free_memory_bytes())} free of {format_size(total)}")
    for name in _VARIABLES:
        if name in os.environ:
            yield Row("Variable", f"{name}={os.environ[name]}")


def describe_cpu(topology: Topology, builds: list[str], root: Path = Path("/")) -> Iterator[Row]:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", (root / "proc/cpuinfo").read_text(), re.MULTILINE))
    flags = (facts.get("flags") or facts.get("Features", "")).split()
    cores = {c.core for c in topology.cpus}
    numa_nodes = {c.numa_node for c in topology.cpus}
    yield Row("CPU", facts.get("model name", "unnamed"))
    yield Row("Features", " ".join(name for name in _FEATURES if name in flags) or "none of note")
    yield Row(
        "Usable", f"cores {len(cores)}, threads {len(topology.cpus)}, NUMA nodes {len(numa_nodes)}"
    )
    if topology.quota is not None and topology.quota < len(topology.cpus):
        advice = "so threads are not pinned. Prefer a cpuset."
        yield Row("Quota", f"{topology.quota:g} CPUs, {advice}", "warning")
    if "amx_bf16" in flags and "amx" not in builds:
        reason = "The CPU has it, but the system refuses it. It needs Linux 5.16 or later."
        yield Row("AMX", reason, "warning")


def describe_placement(mesh: MeshPlacement, device: str) -> Iterator[Row]:
    for role, nodes in (("Decode node", mesh.decode), ("Prefill node", mesh.prefill)):
        for node in nodes:
            lent = f", and {node.borrow_cpus} while others idle" if node.borrow_cpus else ""
            where = f"CPUs {node.cpus}{lent}" if node.pin_threads else f"{len(node.cpus)} threads"
            if device == "cpu":
                yield Row(role, where)
            elif role == "Decode node":
                yield Row(role, f"on {device}")
            else:
                yield Row(role, f"{where}, if it is asked for or predicted to help")
