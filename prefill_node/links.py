"""What a prefill node knows of its links from other prefill nodes, by which routers plan chains."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import AsyncGenerator
from hashlib import sha256
from pathlib import Path

import grpc

from engine.settings import EngineSettings
from kvrelay.internal.net.membership import Membership
from kvrelay.internal.node.failed_links import FailedLinks
from kvrelay.internal.node.link_timings import LinkTimings
from kvrelay.v1.node_pb2 import PrefillLoad
from kvrelay.v1.prefill_pb2 import FillerRequest, FillerResponse
from kvrelay.v1.prefill_pb2_grpc import PrefillStub

_FILLER_BYTES = 256 << 10
_FILLER_MESSAGES = 32
_TIMED_SECONDS = 0.3  # after which the rest of the filler is not waited for
_FILLER_TIMEOUT_SECONDS = 10.0


class Links:
    """It lives on the event loop."""

    def __init__(self, membership: Membership, token_bytes: int) -> None:
        self.membership = membership
        self.timings = LinkTimings(token_bytes, fades=False)
        self.failed = FailedLinks(membership)
        self._token_bytes = token_bytes

    def add_to(self, load: PrefillLoad, now: float) -> None:
        self.timings.add_to(load, now)
        load.failed_links.update(self.failed.reasons)

    async def measure(self, address: str) -> None:
        """Replaces what is known of the link from that node by a new timing, or notes a failure."""
        try:
            arrivals = await self._read_filler(address)
        except grpc.aio.AioRpcError as error:
            self.failed.add(address, f"{error.code().name}: {error.details()}")
            return
        if gaps := [later - earlier for earlier, later in itertools.pairwise(arrivals)]:
            seconds = statistics.median(gaps) * len(gaps)  # a hiccup is not the link's speed
            tokens = len(gaps) * _FILLER_BYTES / self._token_bytes
            self.timings.forget(address)
            self.timings.note(address, seconds, tokens, time.monotonic())

    async def _read_filler(self, address: str) -> list[float]:
        """Returns the time at which each message came."""
        arrivals = []
        async with self.membership.open_channel(address, bulk=True) as channel:
            async for _ in PrefillStub(channel).Filler(
                FillerRequest(), metadata=self.membership.metadata, timeout=_FILLER_TIMEOUT_SECONDS
            ):
                arrivals.append(time.monotonic())
                enough = _TIMED_SECONDS if len(arrivals) > 3 else _FILLER_TIMEOUT_SECONDS / 4
                if arrivals[-1] - arrivals[0] > enough:
                    break
        return arrivals


async def filler() -> AsyncGenerator[FillerResponse, None]:
    message = FillerResponse(data=os.urandom(_FILLER_BYTES))  # which no tunnel can compress
    for _ in range(_FILLER_MESSAGES):
        yield message


def core_pool(settings: EngineSettings) -> str:
    """Names the cores that the node shares with others, alike on all of them. "" if it has none."""
    if not settings.core_marks:
        return ""
    marks = Path(settings.core_marks).stat()
    kernel = ""
    with contextlib.suppress(OSError):
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
    cpus = sorted({*(settings.cpus or ()), *(settings.borrow_cpus or ())})
    return sha256(repr((kernel, marks.st_dev, marks.st_ino, cpus)).encode()).hexdigest()[:16]
