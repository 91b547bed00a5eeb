"""The CPU time and memory that this process may use, under cgroup v1 and v2.

`root` is the folder that holds `proc` and `sys`.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from kvrelay.internal.paths import read_or_empty

# Per cgroup version: the limit's file, the usage's file, and the prefix of memory.stat's keys.
# All three count the cgroups below too.
_MEMORY_FILES = [
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ("memory.max", "memory.current", ""),
]


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Returns the tightest quota of the enclosing cgroups, in CPUs, or None if there is none."""
    quotas = []
    for folder in _enclosing_cgroups(root, "cpu"):
        # Version 2 has both numbers in one file. No quota reads as "max" there, and -1 in v1.
        quota, period = read_or_empty(folder / "cpu.max").split() or (
            read_or_empty(folder / "cpu.cfs_quota_us"),
            read_or_empty(folder / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def host_free_bytes(root: Path = Path("/")) -> int:
    return _read_table(root / "proc/meminfo")["MemAvailable:"] * 1024


def free_memory_bytes(root: Path = Path("/")) -> int:
    """Returns what can still be allocated before the host, or any enclosing cgroup, runs out."""
    free = host_free_bytes(root)
    for folder in _enclosing_cgroups(root, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = read_or_empty(folder / limit_file), read_or_empty(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                # File cache counts as free, as in MemAvailable. Another node's mapping of the same
                # weights is file cache, and must not be charged to this one a second time.
                stat = _read_table(folder / "memory.stat")
                reclaimable = sum(stat.get(prefix + k, 0) for k in ("active_file", "inactive_file"))
                free = min(free, int(limit) - max(int(usage) - reclaimable, 0))
    return max(free, 0)


def _enclosing_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its visible ancestors. All limits apply."""
    own: dict[str, PurePosixPath] = {}
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)

    for line in read_or_empty(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        mounted_cgroup, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        top = root / mount_point.lstrip("/")
        yield top
        # A container often mounts only its own part of the tree.
        if own[kind].is_relative_to(mounted_cgroup):
            below = own[kind].relative_to(mounted_cgroup)
            yield from (top / path for path in (below, *below.parents) if path.parts)


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_or_empty(path).splitlines())
    return {row[0]: int(row[1]) for row in rows}
