"""The replies of the Messages API."""

from collections.abc import Sequence

from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH
from router.answers.delta import Delta
from router.api.http.base.blocks import Block, BlockFormat
from router.api.http.base.format import named_event
from router.api.http.messages.body import MessagesBody
from router.api.http.transport.error_reply import anthropic_error
from router.errors import ApiError
from router.requests.chat import read_arguments
from router.requests.schema import Json

# The type of a block's deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesFormat(BlockFormat[MessagesBody]):
    def whole(self, answers: Sequence[Delta]) -> Json:
        self.events(answers[0])  # builds the blocks
        return self._message() | self._ending()

    def progress_events(self, fields: Json) -> str:
        return named_event("ping", fields)  # message_start waits, since it has the cached tokens

    def last_events(self) -> str:
        ending = named_event("message_delta", {"delta": self._ending(), "usage": self._usage()})
        return ending + named_event("message_stop", {})

    def error_event(self, error: ApiError) -> str:
        return named_event("error", anthropic_error(error))

    def _start(self) -> str:
        return named_event("message_start", {"message": self._message()})

    def _open(self, block: Block) -> str:
        fields = {"index": block.index, "content_block": _content(block)}
        return named_event("content_block_start", fields)

    def _add(self, block: Block, piece: str) -> str:
        kind, name = _DELTAS[block.kind]
        fields = {"index": block.index, "delta": {"type": kind, name: piece}}
        return named_event("content_block_delta", fields)

    def _close(self, block: Block) -> str:
        return named_event("content_block_stop", {"index": block.index})

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.generation.arrival.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model.reply_name(self.body.model),
            "content": [_content(block) for block in self.blocks],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        last = self.latest
        if last.finish_reason == FINISH_REASON_LENGTH:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(last.stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop}
        return {
            "stop_reason": "tool_use" if last.called_tools else "end_turn",
            "stop_sequence": None,
        }

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.content}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.content, "signature": ""}
    arguments = read_arguments(block.content)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
