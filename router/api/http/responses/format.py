"""The replies of the Responses API."""

import itertools
import time
from collections.abc import Sequence

from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH
from router.answers.delta import Delta
from router.answers.generation import Generation
from router.api.http.base.blocks import Block, BlockFormat
from router.api.http.base.format import named_event
from router.api.http.responses.body import ResponsesBody
from router.api.http.responses.tools import ClientTool
from router.api.http.transport.error_reply import openai_error
from router.errors import ApiError
from router.model.served_model import Model
from router.requests.schema import Json

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesFormat(BlockFormat[ResponsesBody]):
    def __init__(self, model: Model, generation: Generation, body: ResponsesBody) -> None:
        super().__init__(model, generation, body)
        self._created = int(time.time())
        self._numbers = itertools.count()

    def whole(self, answers: Sequence[Delta]) -> Json:
        self.events(answers[0])  # builds the blocks
        return self._finished()

    def progress_events(self, fields: Json) -> str:
        start = self._start_once()
        return start + self._event("in_progress", response=self._response("in_progress"), **fields)

    def last_events(self) -> str:
        response = self._finished()
        return self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> str:
        """Returns two events. Agents read the first one's response, and SDKs raise at the other."""
        failure = {"code": "server_error", "message": str(error)}
        failed = self._event("failed", response=self._response("failed") | {"error": failure})
        fields = {"sequence_number": next(self._numbers), "param": None, **failure}
        return failed + named_event("error", fields | openai_error(error))

    def _start(self) -> str:
        response = self._response("in_progress")
        return "".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def _open(self, block: Block) -> str:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        item["content"] = []
        added = self._event("output_item.added", output_index=block.index, item=item)
        return added + self._event("content_part.added", **self._position(block), part=_part(block))

    def _add(self, block: Block, piece: str) -> str:
        if block.kind == "call" and self._tool(block).is_custom:
            return ""  # the model writes its input inside JSON, so it is sent whole
        return self._event(
            f"{_STREAMS[block.kind]}.delta", **self._position(block), delta=piece, logprobs=[]
        )

    def _close(self, block: Block) -> str:
        name = f"{_STREAMS[block.kind]}.done"
        place = self._position(block)
        item = self._item(block)
        if item["type"] == "custom_tool_call":
            text = self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            text += self._event("custom_tool_call_input.done", **place, input=item["input"])
        elif block.kind == "call":
            text = self._event(name, **place, name=item["name"], arguments=block.content)
        else:
            text = self._event(name, **place, text=block.content, logprobs=[])
            text += self._event("content_part.done", **place, part=_part(block))
        return text + self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: object) -> str:
        return named_event(f"response.{kind}", {"sequence_number": next(self._numbers), **fields})

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.generation.arrival.id}_{block.index}"

    def _position(self, block: Block) -> Json:
        return {"item_id": self._id(block), "output_index": block.index, "content_index": 0}

    def _tool(self, block: Block) -> ClientTool:
        """Returns the tool that the block calls, or a plain one if the model made the name up."""
        return self.body.offered.get(block.name or "") or ClientTool({"name": block.name})

    def _item(self, block: Block) -> Json:
        cut = self.latest.finish_reason == FINISH_REASON_LENGTH and block is self.blocks[-1]
        item: Json = {"id": self._id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._tool(block).call_fields(block.content)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _finished(self) -> Json:
        generation = self.generation
        cut = self.latest.finish_reason == FINISH_REASON_LENGTH
        response = self._response("incomplete" if cut else "completed")
        response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        response["usage"] = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        return response

    def _response(self, status: str) -> Json:
        body = self.body
        sampling = self.generation.choices[0].request.sampling
        return {
            "id": f"resp_{self.generation.arrival.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model.reply_name(self.body.model),
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self.blocks],
            "instructions": body.instructions,
            "max_output_tokens": body.max_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            # Rounded, since the nodes' float32 makes 0.699999988 of 0.7.
            "temperature": round(sampling.temperature, 6),
            "top_p": round(sampling.top_p, 6),
            "tool_choice": body.tool_choice,
            "tools": list(map(_echoed, body.tools)),
            "store": False,
        }


def _echoed(tool: Json) -> Json:
    """Returns a request's tool with the fields that a reply must have, and a request need not."""
    return {"parameters": None, "strict": False} | tool if tool.get("type") == "function" else tool


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.content}
    return {"type": "output_text", "text": block.content, "annotations": [], "logprobs": []}
