"""The further processes of a node with --tensor-parallel-size. They and the node end together."""

import atexit
import contextlib
import dataclasses
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from engine.backends.ranks.link import Followers, Link, RankLostError
from engine.settings import DeviceSettings, EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.settings import flag
from launcher.arguments.flags import as_arguments, environment_without_flags, is_secret
from launcher.logs import log_as
from launcher.placement.nodes import Placement, process_affinity
from launcher.placement.ranks import place_ranks
from launcher.placement.topology import read_topology
from launcher.processes.children import describe_end
from launcher.processes.orphans import PARENT_VARIABLE

log = logging.getLogger(__name__)

S = TypeVar("S", bound=EngineSettings)

# A rank's sockets close just before it can be waited for, and only that wait tells how it ended.
_BLAME_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class RankSettings(EngineSettings):
    node: str = flag("", "The node's name in the logs.")
    rank: int = flag(1, "Which rank this is.")
    link: int = flag(-1, "The descriptor of the socket to rank 0.")
    store: int = flag(-1, "The descriptor of the file in which the ranks meet.")


def check_ranks(settings: EngineSettings) -> None:
    """Refuses what ranks cannot be combined with. The device is no longer auto."""
    if (ranks := settings.tensor_parallel_size) == 1:
        return
    if isinstance(settings, DeviceSettings) and settings.device != "cpu":
        raise SetupError(
            f"--tensor-parallel-size {ranks} splits only CPU nodes, and decoding would be on a "
            "GPU. Leave it out, or give --device cpu."
        )
    if settings.lora_modules:
        raise SetupError(
            f"--tensor-parallel-size {ranks} cannot be used with --lora-modules. Leave it out, or "
            "merge the adapter into the weights."
        )
    if settings.claims_dir:
        raise SetupError(
            f"--tensor-parallel-size {ranks} cannot be used with --claims-dir, which keeps a node "
            "on one NUMA node. Set that to '', and give --cpus and --kv-cache-memory-bytes."
        )


def start_ranks(name: str, settings: S) -> tuple[S, Followers | None]:
    """Divides the node's CPUs, and returns rank 0's settings. This process becomes that rank.

    Call it from the main thread: the kernel kills a child when the thread that started it ends.
    """
    if settings.tensor_parallel_size == 1:
        return settings, None
    assert settings.cpus
    topology = read_topology()
    node = Placement(settings.cpus, settings.borrow_cpus or CpuList(), settings.pin_threads)
    placements = place_ranks(topology, node, settings.tensor_parallel_size)
    affinities = [process_affinity(topology, placement) for placement in placements]
    store = os.memfd_create("kvrelay-ranks")
    watch = _Watch()
    links = []
    for rank, placement in enumerate(placements[1:], 1):
        ours, theirs = socket.socketpair()
        with theirs:
            os.sched_setaffinity(0, affinities[rank])  # which the child inherits
            given = {"node": name, "rank": rank, "link": theirs.fileno(), "store": store}
            watch.add(rank, _spawn(_placed(settings, placement), given))
        links.append(Link(ours))
    os.sched_setaffinity(0, affinities[0])
    cpus = [placement.cpus for placement in placements]
    return _placed(settings, placements[0]), Followers(links, store, cpus, watch.on_lost)


def run_rank(settings: RankSettings) -> None:
    """Run one further rank of a node. Only that node starts it."""
    log_as(f"{settings.node}/{settings.rank}", settings)
    # A supervisor may signal every process of a service, and the node needs its ranks to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    from engine.loading.targets.ranks import run_follower
    from launcher.processes.cache_watch import exit_when_weights_change

    exit_when_weights_change()
    with contextlib.suppress(RankLostError):
        link = Link(socket.socket(fileno=settings.link))
        run_follower(settings, settings.rank, link, settings.store)
    time.sleep(_BLAME_SECONDS)  # the node names the first rank to end, and kills the others
    os._exit(1)


def _placed(settings: S, placement: Placement) -> S:
    return dataclasses.replace(
        settings, cpus=placement.cpus, borrow_cpus=placement.borrow_cpus or None
    )


def _spawn(settings: EngineSettings, given: dict[str, Any]) -> subprocess.Popen[bytes]:
    fields = dataclasses.fields(EngineSettings)
    values = {f.name: getattr(settings, f.name) for f in fields if not is_secret(f)} | given
    with contextlib.ExitStack() as files:
        passed = [given["link"], given["store"]]
        if settings.core_marks:  # it may have no name but in this process
            marks = os.open(settings.core_marks, os.O_RDWR)
            passed.append(marks)
            files.callback(os.close, marks)
            values["core_marks"] = f"/proc/self/fd/{marks}"
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "launcher", "rank", *as_arguments(RankSettings(**values))],
            env=environment_without_flags(RankSettings) | {PARENT_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            pass_fds=passed,
            start_new_session=True,
        )


class _Watch:
    """Ends the node when a rank ends. Without that rank's heads it could not even drain.

    Its connections close with it, which tells the routers to resume its streams elsewhere.
    """

    def __init__(self) -> None:
        self._ending = threading.Lock()  # taken once, and kept
        atexit.register(self._at_exit)

    def add(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        def wait() -> None:
            self._end_node(f"Rank {rank} {describe_end(process.wait())}")

        threading.Thread(target=wait, daemon=True).start()

    def on_lost(self) -> NoReturn:
        time.sleep(_BLAME_SECONDS)
        self._end_node("The ranks have lost their connection")

    def _end_node(self, cause: str) -> NoReturn:
        self._ending.acquire()
        log.error("%s, so this node ends.", cause)
        os._exit(1)  # and the kernel kills the other ranks

    def _at_exit(self) -> None:
        self._ending.acquire()  # from here on, a rank's end is no fault
