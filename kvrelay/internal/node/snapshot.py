"""How the event loop learns what the compute thread is doing, without reading its state."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# Without news, routers get a status only twice a second, so mere progress need be no fresher.
_REFRESH_SECONDS = 0.1
# With a long queue a snapshot takes a while. Refreshing gets at most this share of the time.
_REFRESH_SHARE = 0.01


class Publisher(Generic[T]):
    """Holds the latest snapshot. Only the compute thread publishes, and any thread reads `latest`.

    A snapshot is never changed, and replacing it is atomic, so there is no lock.
    """

    def __init__(self, take: Callable[[], T], version: Callable[[], int]) -> None:
        """`version` grows whenever a request comes, goes, or gets or loses its KV."""
        self._take = take
        self._version = version
        self.publish()

    def publish(self) -> None:
        started = time.monotonic()
        self.latest: T = self._take()
        self._published_version = self._version()
        now = time.monotonic()
        self._due = now + max(_REFRESH_SECONDS, (now - started) / _REFRESH_SHARE)

    def publish_if_stale(self) -> None:
        """Publishes a new version at once, and mere progress now and then. Cheap for every step."""
        if self._version() != self._published_version or time.monotonic() >= self._due:
            self.publish()
