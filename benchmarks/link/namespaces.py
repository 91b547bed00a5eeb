"""Two network namespaces, joined by one link whose speed can be limited."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

FAR, NEAR = "10.99.0.1", "10.99.0.2"  # of the prefill node, and of everything else


@contextmanager
def namespaces() -> Iterator[tuple[str, str]]:
    """Yields the names of the far one and the near one."""
    far, near = (f"kvrelay-{side}-{os.getpid()}" for side in ("far", "near"))
    with ExitStack() as stack:
        for name in (far, near):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add kv netns {far} type veth peer name kv netns {near}")
        for name, address in ((far, FAR), (near, NEAR)):
            _run(f"ip -n {name} address add {address}/24 dev kv")
            _run(f"ip -n {name} link set kv up")
            _run(f"ip -n {name} link set lo up")
        yield far, near


def inside(namespace: str) -> list[str]:
    """Returns the words that run a command in that namespace."""
    return ["ip", "netns", "exec", namespace]


def limit_rate(namespace: str, megabits: int) -> None:
    """Limits what that namespace sends each second."""
    bucket = f"tbf rate {megabits}mbit burst 128kb latency 50ms"
    _run(f"tc -n {namespace} qdisc add dev kv root {bucket}")


def _run(line: str) -> None:
    subprocess.run(line.split(), check=True)
