"""Checks that a prefill pod's threads follow the cores or the quota that it was given."""

from typing import NamedTuple

from deployment.checking import Client, Json, eventually, parse_cpus, require
from deployment.kubernetes.namespace import PREFILL, Namespace
from deployment.kubernetes.prefill import host_of, long_prompt, prefill_nodes


class Thread(NamedTuple):
    ticks: int  # of CPU time
    cpus: set[int]


def read_threads(namespace: Namespace, pod: Json) -> dict[str, Thread]:
    """Returns the threads of the node's process, by their id."""
    script = "for t in /proc/1/task/*; do echo $(cat $t/stat; grep Cpus_allowed_l $t/status); done"
    threads = {}
    for line in namespace.shell(pod, script).splitlines():
        if "Cpus_allowed_list" in line:  # or the thread has just ended
            fields = line.rpartition(")")[2].split()
            ticks = int(fields[11]) + int(fields[12])  # in user and in kernel mode
            threads[line.split()[0]] = Thread(ticks, parse_cpus(fields[-1]))
    return threads


def check_cores(namespace: Namespace, client: Client) -> None:
    """Asks the kernel which of the prefill pod's threads compute a prompt, and where."""
    [(ip, pod)] = namespace.ready_pods("prefill").items()
    eventually(
        lambda: [host_of(node["address"]) for node in prefill_nodes(client)] == [ip],
        f"the one prefill node is a {pod['status']['qosClass']} pod",
    )
    [node] = prefill_nodes(client)
    before = read_threads(namespace, pod)
    client.chat(long_prompt(node)[0], 4)
    after = read_threads(namespace, pod)
    ticks = {key: after[key].ticks - before.get(key, Thread(0, set())).ticks for key in after}
    computing = [after[key].cpus for key in after if ticks[key] > max(ticks.values()) / 2]

    limit = int(pod["spec"]["containers"][0]["resources"]["limits"]["cpu"])
    cpuset = namespace.shell(pod, "grep Cpus_allowed_list /proc/self/status").split()[-1]
    given = parse_cpus(cpuset)
    facts = f"with a limit of {limit} on CPUs {cpuset}, the threads that compute"
    require(0 < len(computing) <= limit, f"{facts} are {len(computing)}")
    if len(given) > limit:
        floating = not node["cpus"] and all(len(cpus) > 1 for cpus in computing)
        require(floating, "they are not pinned, since the limit is only a quota")
        return
    pins = parse_cpus(node["cpus"])
    one_each = sorted(map(sorted, computing)) == [[cpu] for cpu in sorted(pins)]
    require(one_each and pins <= given, f"each is pinned to a core of its own: {node['cpus']}")


def check_quota(namespace: Namespace, client: Client) -> None:
    """Makes the prefill pod Burstable, so that no CPU Manager gives it cores."""
    [pod] = namespace.ready_pods("prefill").values()
    # The old pod goes first, or on a small host its cores would be missing from the shared ones.
    namespace.kubectl("scale", PREFILL, "--replicas=0")
    namespace.wait_until_gone([pod])
    namespace.kubectl("set", "resources", PREFILL, "--requests=cpu=100m")
    namespace.kubectl("scale", PREFILL, "--replicas=1")
    namespace.wait_for_rollouts()
    check_cores(namespace, client)
