import psutil
import pytest

from kvrelay.internal.host.cgroup import cpu_quota, free_memory_bytes
from tests.launcher.machines import CGROUP_V2_MOUNT, write

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712
MEMINFO = {"proc/meminfo": f"MemTotal: {128 << 20} kB\nMemAvailable:   {100 << 20} kB"}


def host_v2(root, files):
    write(root, {"proc/self/cgroup": "0::/pod/app", "proc/self/mountinfo": CGROUP_V2_MOUNT})
    write(root / "sys/fs/cgroup", files)
    return write(root, MEMINFO)


def host_v1(root, files):
    """Has an empty v2 tree beside the v1 controllers, as systemd's hybrid layout does."""
    mounts = [
        "31 25 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
        "32 25 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset",
        "33 25 0:29 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct",
        "34 25 0:30 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
    ]
    own = "4:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n2:cpuset:/other\n0::/other"
    write(root, {"proc/self/cgroup": own, "proc/self/mountinfo": "\n".join(mounts)})
    write(root / "sys/fs/cgroup", files)
    return write(root, MEMINFO)


@pytest.mark.parametrize(
    ("pod", "app", "expected"),
    [(None, None, None), (None, 250, 2.5), (150, None, 1.5), (150, 400, 1.5), (800, 400, 4)],
)
def test_the_tightest_enclosing_quota_holds(tmp_path, pod, app, expected):
    v1, v2 = {}, {}
    for path, quota in {"pod": pod, "pod/app": app, "other": 10, "pod/other": 10}.items():
        v2[f"{path}/cpu.max"] = f"{quota * 500 if quota else 'max'} 50000"
        v1[f"cpu/{path}/cpu.cfs_quota_us"] = quota * 500 if quota else -1
        v1[f"cpu/{path}/cpu.cfs_period_us"] = 50_000
    assert cpu_quota(host_v1(tmp_path / "v1", v1)) == expected
    assert cpu_quota(host_v2(tmp_path / "v2", v2)) == expected


@pytest.mark.parametrize(
    ("pod", "app", "expected"),  # each is (limit, usage, file cache), in GiB
    [
        ((None, 9, 0), (None, 9, 0), 100),
        ((None, 9, 0), (200, 9, 0), 100),
        ((None, 9, 3), (16, 9, 3), 10),
        ((32, 30, 3), (16, 9, 3), 5),
        ((None, 9, 0), (8, 9, 0), 0),
    ],
)
def test_free_memory_is_the_least_room_at_any_level(tmp_path, pod, app, expected):
    v1, v2 = {}, {}
    for path, (limit, usage, cache) in {"pod": pod, "pod/app": app}.items():
        half = cache * GIB // 2
        v2[f"{path}/memory.max"] = limit * GIB if limit else "max"
        v2[f"{path}/memory.current"] = usage * GIB
        v2[f"{path}/memory.stat"] = f"active_file {half}\ninactive_file {half}"
        v1[f"memory/{path}/memory.limit_in_bytes"] = limit * GIB if limit else V1_UNLIMITED
        v1[f"memory/{path}/memory.usage_in_bytes"] = usage * GIB
        v1[f"memory/{path}/memory.stat"] = (
            f"active_file 0\ntotal_active_file {half}\ntotal_inactive_file {half}"
        )
    assert free_memory_bytes(host_v1(tmp_path / "v1", v1)) == expected * GIB
    assert free_memory_bytes(host_v2(tmp_path / "v2", v2)) == expected * GIB


def test_a_cgroup_below_a_containers_own_is_found(tmp_path):
    mount = CGROUP_V2_MOUNT.replace(" / ", " /docker/c0 ")
    write(tmp_path, {"proc/self/cgroup": "0::/docker/c0/job", "proc/self/mountinfo": mount})
    write(tmp_path / "sys/fs/cgroup", {"cpu.max": "800 100", "job/cpu.max": "300 100"})
    assert cpu_quota(tmp_path) == 3


def test_without_cgroups_only_the_host_limits(tmp_path):
    write(tmp_path, MEMINFO)
    assert cpu_quota(tmp_path) is None
    assert free_memory_bytes(tmp_path) == 100 * GIB


def test_reads_this_machine():
    assert 0 < free_memory_bytes() < psutil.virtual_memory().total
