"""Gathers responses on the compute thread, and hands them to the event loop in one go."""

import time

from decode_node.stream import Event, Failure, Stream
from kvrelay.v1.common_pb2 import TokenLogprobs
from kvrelay.v1.decode_pb2 import DecodeResponse, Interruption, Tokens

# A message costs this node and the router a good part of a small model's step, so the tokens of
# faster steps go out together. A first or last token never waits.
_MESSAGE_SECONDS = 0.010


class Outbox:
    def __init__(self) -> None:
        self._responses: dict[Stream, DecodeResponse] = {}
        self._due = 0.0

    def put_token(self, stream: Stream, logprobs: TokenLogprobs | None) -> None:
        """Adds the stream's newest token."""
        if scores := stream.prompt_scores:
            *leading, last = (DecodeResponse(tokens=each) for each in scores.messages)
            self._send([(stream, each) for each in leading])
            self._responses[stream], stream.prompt_scores = last, None
        if stream not in self._responses:
            index = len(stream.tokens) - stream.prompt_length - 1
            self._responses[stream] = DecodeResponse(tokens=Tokens(index=index))
        tokens = self._responses[stream].tokens
        tokens.token_ids.append(stream.tokens[-1])
        if logprobs is not None:
            tokens.logprobs.append(logprobs)
        tokens.finish_reason = stream.finish_reason()
        if not stream.has_output:
            tokens.cached_tokens = max(stream.cached, stream.cached_remotely)
            tokens.waited_seconds = stream.waited_here() + stream.waited_remotely
        if tokens.finish_reason or not stream.has_output:
            stream.has_output, self._due = True, 0.0

    def count_draft(self, stream: Stream, drafted: int, accepted: int) -> None:
        """After the step's tokens. The router adds these up."""
        if response := self._responses.get(stream):
            counts = response.tokens.speculation
            counts.drafts += 1
            counts.draft_tokens += drafted
            counts.accepted_tokens += accepted

    def interrupt(self, stream: Stream, interruption: Interruption) -> None:
        self.flush()
        self._send([(stream, DecodeResponse(interruption=interruption))])

    def fail(self, stream: Stream, error: Failure) -> None:
        self.flush()
        self._send([(stream, error)])

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if responses := self._responses:
            self._responses, self._due = {}, time.monotonic() + _MESSAGE_SECONDS
            self._send(list(responses.items()))

    def _send(self, events: list[tuple[Stream, Event]]) -> None:
        if events:
            events[0][0].loop.call_soon_threadsafe(_deliver, events)


def _deliver(events: list[tuple[Stream, Event]]) -> None:
    for stream, event in events:
        stream.responses.put_nowait(event)
