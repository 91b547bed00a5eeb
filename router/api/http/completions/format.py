"""The replies of the chat and text completion endpoints."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Logprob
from router.answers.delta import Delta
from router.answers.generation import Generation
from router.api.http.base.bodies import Body
from router.api.http.base.format import ReplyFormat, event
from router.api.http.transport.error_reply import openai_error
from router.errors import ApiError
from router.model.dialect import CallDelta
from router.model.served_model import Model
from router.requests.schema import Json

_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}
_LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class _ChoicesFormat(ReplyFormat[Body]):
    """What the two endpoints share: a list of choices, whole or in chunks."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_fields: ClassVar[Json]  # of a choice in a chunk that adds nothing

    def __init__(self, model: Model, generation: Generation, body: Body) -> None:
        super().__init__(model, generation, body)
        self._started_choices: set[int] = set()  # the choices that have had a chunk
        self._head = {
            "id": f"{self.id_prefix}-{generation.arrival.id}",
            "created": int(time.time()),
            "model": model.reply_name(body.model),
        }

    def whole(self, answers: Sequence[Delta]) -> Json:
        choices = [self._choice(answer, self._whole_fields(answer)) for answer in answers]
        return self._reply(self.whole_object, choices) | {"usage": self._usage()}

    def events(self, delta: Delta) -> str:
        chunk = self._reply(self.chunk_object, [self._choice(delta, self._chunk_fields(delta))])
        if self.body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return event(chunk)

    def progress_events(self, fields: Json) -> str:
        # With a choice, since clients read the first without looking.
        choice = {"index": 0, **self.empty_fields, "logprobs": None, "finish_reason": None}
        return event(self._reply(self.chunk_object, [choice]) | fields)

    def last_events(self) -> str:
        usage = event(self._reply(self.chunk_object, []) | {"usage": self._usage()})
        return (usage if self.body.stream_options.include_usage else "") + "data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> str:
        return event(openai_error(error))

    def _reply(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _usage(self) -> Json:
        prompt = self.generation.prompt_tokens
        output = self.generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self.generation.cached_tokens},
        }

    def _choice(self, delta: Delta, fields: Json) -> Json:
        reason = _FINISH_REASONS.get(delta.finish_reason)
        choice = {
            "index": delta.index,
            **fields,
            "logprobs": None if self.body.top_logprobs is None else self._logprobs(delta),
            "finish_reason": "tool_calls" if reason == "stop" and delta.called_tools else reason,
        }
        if reason:
            choice["stop_reason"] = delta.stop
        if self.body.return_token_ids:
            choice["token_ids"] = list(delta.token_ids)
            if delta.index not in self._started_choices:
                request = self.generation.choices[delta.index].request
                choice["prompt_token_ids"] = list(request.prompt_token_ids)
        self._started_choices.add(delta.index)
        return choice

    def _token_text(self, token_id: int) -> str:
        """Returns a token's text for logprobs.

        Part of a character is spelt out as bytes, since as U+FFFD different tokens would look
        alike.
        """
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        data = self.model.tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _whole_fields(self, answer: Delta) -> Json: ...

    @abstractmethod
    def _chunk_fields(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatFormat(_ChoicesFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    empty_fields: ClassVar[Json] = {"delta": {}}

    def _reply(self, kind: str, choices: list[Json]) -> Json:
        reply = super()._reply(kind, choices)
        if self.body.return_token_ids:
            for choice in choices:
                if "prompt_token_ids" in choice:  # a chat has one prompt, so vLLM has them here
                    reply["prompt_token_ids"] = choice.pop("prompt_token_ids")
        return reply

    def _whole_fields(self, answer: Delta) -> Json:
        message = {"role": "assistant", "content": None, "refusal": None, **_message_fields(answer)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message}

    def _chunk_fields(self, delta: Delta) -> Json:
        # The role has no chunk of its own, which benchmarks would time as the first token.
        role = {} if delta.index in self._started_choices else {"role": "assistant"}
        return {"delta": role | _message_fields(delta)}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            {**self._entry(at.chosen), "top_logprobs": [self._entry(entry) for entry in at.top]}
            for at in delta.logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, entry: Logprob) -> Json:
        data = list(self.model.tokenizer.token_bytes(entry.token_id))
        return {"token": self._token_text(entry.token_id), "logprob": _finite(entry), "bytes": data}


class CompletionFormat(_ChoicesFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    empty_fields: ClassVar[Json] = {"text": ""}

    def __init__(self, model: Model, generation: Generation, body: Body) -> None:
        super().__init__(model, generation, body)
        self._echoed: dict[int, int] = {}  # characters, by choice

    def _whole_fields(self, answer: Delta) -> Json:
        if not answer.echo:
            return {"text": answer.text}
        self._echoed[answer.index] = len(answer.echo.text)
        return {"text": answer.echo.text + answer.text}

    def _chunk_fields(self, delta: Delta) -> Json:
        return self._whole_fields(delta)

    def _logprobs(self, delta: Delta) -> Json:
        token_ids = [*delta.token_ids]
        positions = [*delta.logprobs]
        offsets = [self._echoed.get(delta.index, 0) + offset for offset in delta.offsets]
        if delta.echo:
            token_ids = [*delta.echo.token_ids, *token_ids]
            positions = [*delta.echo.logprobs, *positions]
            offsets = [*delta.echo.offsets, *offsets]
        unscored = [None] if delta.echo else []  # nothing predicts a prompt's first token
        # This API lists the chosen token too, even when it is not among the likeliest.
        tops = (
            {self._token_text(entry.token_id): _finite(entry) for entry in (*at.top, at.chosen)}
            for at in positions
        )
        return {
            "tokens": [self._token_text(token_id) for token_id in token_ids],
            "token_logprobs": [*unscored, *(_finite(at.chosen) for at in positions)],
            "top_logprobs": [*unscored, *tops],
            "text_offset": offsets,
        }


def _message_fields(delta: Delta) -> Json:
    fields: Json = {}
    if delta.reasoning:  # vLLM's clients read the first, and llama.cpp's the second
        fields["reasoning"] = delta.reasoning
        fields["reasoning_content"] = delta.reasoning
    if delta.text or not delta.calls:
        fields["content"] = delta.text
    if delta.calls:
        fields["tool_calls"] = [_call(call) for call in delta.calls]
    return fields


def _call(call: CallDelta) -> Json:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _finite(entry: Logprob) -> float:
    return max(_LOWEST_LOGPROB, entry.logprob)
