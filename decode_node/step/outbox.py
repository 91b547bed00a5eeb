"""Gathers events on the compute thread, and hands them to the event loop in one go."""

import time

from decode_node.step.stream import Event, Mailbox, Stream
from kvrelay.v1.common_pb2 import TokenLogprobs
from kvrelay.v1.decode_pb2 import DecodeResponse, Tokens

# A message costs this node, the router and a local client about a millisecond together, so the
# tokens of fast steps share one. A first or last token never waits, and nor does any other event.
_GPU_MESSAGE_SECONDS = 0.010
# On a CPU that time is taken from the steps, so messages are rarer, the more so for many streams.
_MESSAGE_SECONDS = 0.020
_STREAMS_AT_FULL_RATE = 8
_LONGEST_WAIT_FACTOR = 2


class Outbox:
    """Nothing leaves before a flush. Each stream's events keep their order."""

    def __init__(self, *, on_gpu: bool = False) -> None:
        self._on_gpu = on_gpu
        self._events: list[tuple[Mailbox, Event]] = []
        self._open: dict[Stream, Tokens] = {}  # the messages among them that take more tokens
        self._due = 0.0
        self.step_seconds = 0.0  # of the latest step

    def put(self, stream: Stream, event: Event) -> None:
        self._events.append((stream.mailbox, event))
        self._due = 0.0

    def put_token(self, stream: Stream, logprobs: TokenLogprobs | None) -> None:
        """Adds the stream's newest token."""
        message = self._open.get(stream)
        if message is None:
            message = self._open_message(stream)
        message.token_ids.append(stream.tokens[-1])
        if logprobs is not None:
            message.logprobs.append(logprobs)
        message.finish_reason = stream.finish_reason()
        if not stream.has_output:
            remote = stream.transfer_result
            message.cached_tokens = max(stream.num_cached, remote.cached_tokens)
            message.waited_seconds = stream.waited_here() + remote.waited_seconds
        if message.finish_reason or not stream.has_output:
            self._due = 0.0

    def count_draft(self, stream: Stream, drafted: int, accepted: int) -> None:
        """Adds a step's speculation to the message that has its tokens. The router sums these."""
        if stream in self._open:
            counts = self._open[stream].speculation
            counts.drafts += 1
            counts.draft_tokens += drafted
            counts.accepted_tokens += accepted

    def is_due(self) -> bool:
        """Returns whether a token that came now would leave at once.

        Tokens wait for another step only if that would end by the due time. So sharing a message
        never makes a gap longer than the pause between messages.
        """
        return time.monotonic() + self.step_seconds > self._due

    def flush_if_due(self) -> None:
        if self.is_due():
            self.flush()

    def flush(self) -> None:
        if self._events:
            mailbox, _ = self._events[0]
            mailbox.loop.call_soon_threadsafe(_deliver, self._events)
            self._due = time.monotonic() + self._pause_after(len(self._open))
            self._events = []
            self._open = {}

    def _pause_after(self, messages: int) -> float:
        """Returns the seconds until tokens leave again, after a flush of so many messages."""
        if self._on_gpu:
            return _GPU_MESSAGE_SECONDS
        factor = max(1, messages / _STREAMS_AT_FULL_RATE)
        return _MESSAGE_SECONDS * min(factor, _LONGEST_WAIT_FACTOR)

    def _open_message(self, stream: Stream) -> Tokens:
        """Begins a message for the stream's newest token. The prompt's logprobs lead the first."""
        if stream.prompt_logprobs:
            *leading, response = (DecodeResponse(tokens=m) for m in stream.prompt_logprobs.messages)
            self._events += [(stream.mailbox, each) for each in leading]
            stream.prompt_logprobs = None
        else:
            response = DecodeResponse()
            response.tokens.index = len(stream.tokens) - stream.prompt_length - 1
        self._events.append((stream.mailbox, response))
        message = response.tokens
        self._open[stream] = message
        return message


def _deliver(events: list[tuple[Mailbox, Event]]) -> None:
    for mailbox, event in events:
        mailbox.events.put_nowait(event)
