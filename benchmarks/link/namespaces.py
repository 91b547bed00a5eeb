"""Network namespaces, joined by links whose speed can be limited."""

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


@contextmanager
def star(count: int, megabits: int) -> Iterator[tuple[str, list[str]]]:
    """Yields a hub that has a switch, and namespaces that each have a link of that speed to it."""
    hub, *spokes = (f"kvrelay-{name}-{os.getpid()}" for name in ("hub", *range(count)))
    with ExitStack() as stack:
        for name in (hub, *spokes):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {name} link set lo up")
        _run(f"ip -n {hub} link add switch type bridge")
        _run(f"ip -n {hub} address add {star_address(count)}/24 dev switch")
        _run(f"ip -n {hub} link set switch up")
        for index, spoke in enumerate(spokes):
            _run(f"ip -n {hub} link add port{index} type veth peer name kv netns {spoke}")
            _run(f"ip -n {hub} link set port{index} master switch up")
            _run(f"ip -n {spoke} address add {star_address(index)}/24 dev kv")
            _run(f"ip -n {spoke} link set kv up")
            limit_rate(spoke, megabits)
            limit_rate(hub, megabits, f"port{index}")
        yield hub, spokes


def star_address(index: int) -> str:
    return f"10.99.1.{index + 1}"


def inside(namespace: str) -> list[str]:
    """Returns the words that run a command in that namespace."""
    return ["ip", "netns", "exec", namespace]


def limit_rate(namespace: str, megabits: int, device: str = "kv") -> None:
    """Limits what that namespace sends each second."""
    bucket = f"tbf rate {megabits}mbit burst 128kb latency 50ms"
    _run(f"tc -n {namespace} qdisc replace dev {device} root {bucket}")


def _run(line: str) -> None:
    subprocess.run(line.split(), check=True)
