"""Writes the /sys and /proc of made-up machines, in the formats that the kernel documents."""

from pathlib import Path

CGROUP_V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def write(root: Path, files: dict[str, object]) -> Path:
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def lay_out(root, numa_nodes, *, allowed=None, running_on=0):
    """`numa_nodes` lists each one's cores, and a core lists its threads."""
    count = sum(len(core) for cores in numa_nodes for core in cores)
    for numa_node, cores in enumerate(numa_nodes):
        for core in cores:
            for cpu in core:
                folder = root / f"sys/devices/system/cpu/cpu{cpu}"
                write(folder, {"topology/thread_siblings_list": ",".join(map(str, core))})
                (folder / f"node{numa_node}").symlink_to(f"../../node/node{numa_node}")
    # proc_pid_stat(5): the name is field 2, and may hold anything. The processor is field 39.
    stat = ["7", "(a) b)", "R", *["0"] * 35, str(running_on), *["0"] * 13]
    mask = allowed or f"0-{count - 1}"
    files = {
        "sys/devices/system/cpu/online": f"0-{count - 1}",
        "proc/self/status": f"Name:\tkvrelay\nCpus_allowed_list:\t{mask}\nMems_allowed_list:\t0",
        "proc/self/stat": " ".join(stat),
    }
    return write(root, files)


def server(root, *, sockets, cores, **details):
    """With SMT, numbered as on Xeons: the first threads of all cores, then the second."""
    total = sockets * cores
    numa_nodes = [
        [(core, core + total) for core in range(socket * cores, (socket + 1) * cores)]
        for socket in range(sockets)
    ]
    return lay_out(root, numa_nodes, **details)


def intel_hybrid(root):
    """4 performance cores with SMT (0-7), then 4 efficiency cores (8-11)."""
    lay_out(root, [[(0, 1), (2, 3), (4, 5), (6, 7), (8,), (9,), (10,), (11,)]])
    return write(root, {"sys/devices/cpu_core/cpus": "0-7", "sys/devices/cpu_atom/cpus": "8-11"})


def arm_big_little(root):
    """4 little cores (0-3), then 4 big ones."""
    lay_out(root, [[(cpu,) for cpu in range(8)]])
    capacities = {f"cpu{cpu}/cpu_capacity": 414 if cpu < 4 else 1024 for cpu in range(8)}
    write(root / "sys/devices/system/cpu", capacities)
    return root


def with_quota(root, cpus, version=2):
    """As a container sees it."""
    quota = round(cpus * 100_000)
    if version == 2:
        files = {
            "proc/self/cgroup": "0::/",
            "proc/self/mountinfo": CGROUP_V2_MOUNT,
            "sys/fs/cgroup/cpu.max": f"{quota} 100000",
        }
    else:
        folder = "sys/fs/cgroup/cpu,cpuacct"
        mount = f"35 30 0:31 /docker/c0 /{folder} ro master:9 - cgroup cgroup rw,cpu,cpuacct"
        files = {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/c0",
            "proc/self/mountinfo": mount,
            f"{folder}/cpu.cfs_quota_us": quota,
            f"{folder}/cpu.cfs_period_us": 100_000,
        }
    return write(root, files)
