"""Reads which CPUs this process may use, and how they are laid out, from /sys and /proc."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvrelay.internal.host.cgroup import cpu_quota
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.paths import read_or_empty

_FULL_CAPACITY = 1024  # the top of the kernel's scale
_PROCESSOR_FIELD = 36  # of /proc/self/stat, counted from after the command's name


@dataclass(frozen=True)
class Cpu:
    """A hardware thread."""

    number: int
    core: int  # the same for the threads of one physical core
    numa_node: int
    speed: int  # only for comparing the cores of a hybrid CPU


@dataclass(frozen=True)
class Topology:
    cpus: tuple[Cpu, ...]  # those inside the cpuset and the affinity mask
    quota: float | None  # in CPUs
    home_numa_node: int  # where the scheduler has put this process


def read_topology(root: Path = Path("/")) -> Topology:
    online = _read_cpus(root / "sys/devices/system/cpu/online")
    # The mask already honours the cpuset, but may name CPUs that are not plugged in.
    [mask] = re.findall(r"Cpus_allowed_list:(.*)", (root / "proc/self/status").read_text())
    allowed = [number for number in CpuList.parse(mask) if number in online or not online]
    stat = (root / "proc/self/stat").read_text().rpartition(")")[2].split()
    return Topology(
        cpus=tuple(_read_cpu(root, number) for number in allowed),
        quota=cpu_quota(root),
        home_numa_node=_read_cpu(root, int(stat[_PROCESSOR_FIELD])).numa_node,
    )


def _read_cpu(root: Path, number: int) -> Cpu:
    """Reads one CPU's place and speed. Sandboxes leave parts of /sys out, so each has a default."""
    folder = root / f"sys/devices/system/cpu/cpu{number}"
    siblings = _read_cpus(folder / "topology/thread_siblings_list")
    numa_nodes = [int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")]
    # Arm tells its little cores by their capacity. Intel lists its efficiency cores apart.
    speed = int(read_or_empty(folder / "cpu_capacity") or _FULL_CAPACITY)
    if number in _read_cpus(root / "sys/devices/cpu_atom/cpus"):
        speed //= 2
    return Cpu(number, min(siblings, default=number), min(numa_nodes, default=0), speed)


def _read_cpus(path: Path) -> CpuList:
    text = read_or_empty(path)
    return CpuList.parse(text) if text else CpuList()
