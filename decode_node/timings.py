"""What a decode node has measured of its steps, its requests and its links."""

from kvrelay.v1.node_pb2 import DecodeLoad

_GUESSED_LINK_BYTES_PER_SECOND = 1e9
_GUESSED_HOLD_SECONDS = 5.0
_LINK_MEMORY_SECONDS = 2.0  # of transfer, over which a measurement fades
_LEAST_LINK_SECONDS = 0.01  # less says more about the scheduler than about the link
_MOST_LINKS = 1024


class Timings:
    def __init__(self, kv_layers: int, token_bytes: int) -> None:
        self.step_seconds = 0.0
        self._hold_seconds = _GUESSED_HOLD_SECONDS
        self._kv_layers = kv_layers
        self._token_bytes = token_bytes
        self._links: dict[str, tuple[float, float]] = {}  # seconds and tokens; latest last

    def note_step(self, seconds: float) -> None:
        """One without a prompt in it."""
        self.step_seconds += (seconds - self.step_seconds) * 0.25

    def note_hold(self, seconds: float) -> None:
        self._hold_seconds += (seconds - self._hold_seconds) * 0.1

    def note_link(self, address: str, seconds: float, tokens: float) -> None:
        """The KV of so many tokens came from `address`, with nothing but the link to slow it."""
        old_seconds, old_tokens = self._links.pop(address, (0.0, 0.0))
        kept = _LINK_MEMORY_SECONDS / (_LINK_MEMORY_SECONDS + seconds)
        self._links[address] = old_seconds * kept + seconds, old_tokens * kept + tokens
        if len(self._links) > _MOST_LINKS:
            del self._links[next(iter(self._links))]

    def message(self) -> DecodeLoad:
        return DecodeLoad(
            step_seconds=self.step_seconds,
            hold_seconds=self._hold_seconds,
            link_token_seconds={
                address: seconds / tokens
                for address, (seconds, tokens) in self._links.items()
                if seconds >= _LEAST_LINK_SECONDS
            },
            default_link_token_seconds=self._token_bytes / _GUESSED_LINK_BYTES_PER_SECOND,
            kv_layers=self._kv_layers,
        )
