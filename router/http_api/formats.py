"""The JSON of replies. Plain dicts, since one is built for every token."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Logprob
from router.errors import ApiError, Overloaded
from router.model import Model
from router.service import Generation
from router.text.output import Delta

Json = dict[str, Any]

_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}
_LOWEST_LOGPROB = -9999.0  # JSON has no -inf


def error_json(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    if isinstance(error, Overloaded):
        kind = "rate_limit_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class Format(ABC):
    """Writes one answer, whole or in chunks."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: Model, generation: Generation) -> None:
        self._token_bytes = model.tokenizer.token_bytes
        self._generation = generation
        self._head = {
            "id": f"{self.id_prefix}-{generation.request.arrival.id}",
            "created": int(time.time()),
            "model": model.name,
        }

    def whole(self, answer: Delta) -> Json:
        choices = [self._choice(answer, self._whole_text(answer.text))]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self.usage(),
        }

    def chunk(self, delta: Delta) -> Json:
        choices = [self._choice(delta, self._chunk_text(delta.text))]
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        prompt, output = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }

    def _choice(self, delta: Delta, text_fields: Json) -> Json:
        wants_logprobs = self._generation.request.top_logprobs is not None
        return {
            "index": 0,
            **text_fields,
            "logprobs": self._logprobs(delta) if wants_logprobs else None,
            "finish_reason": _FINISH_REASONS.get(delta.finish_reason),
        }

    def _spell(self, entry: Logprob) -> str:
        """Part of a character is spelt out, since as U+FFFD different tokens would look alike."""
        data = self._token_bytes(entry.token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _role_sent = False

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_text(self, text: str) -> Json:
        if self._role_sent:
            return {"delta": {"content": text}}
        # The role has no chunk of its own, which benchmarks would time as the first token.
        self._role_sent = True
        return {"delta": {"role": "assistant", "content": text}}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            {**self._entry(at.chosen), "top_logprobs": [self._entry(entry) for entry in at.top]}
            for at in delta.logprobs
        ]
        return {"content": content}

    def _entry(self, entry: Logprob) -> Json:
        data = list(self._token_bytes(entry.token_id))
        return {"token": self._spell(entry), "logprob": _finite(entry), "bytes": data}


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [self._spell(at.chosen) for at in delta.logprobs],
            "token_logprobs": [_finite(at.chosen) for at in delta.logprobs],
            # This API lists the chosen token too, even when it is not among the likeliest.
            "top_logprobs": [
                {self._spell(entry): _finite(entry) for entry in (*at.top, at.chosen)}
                for at in delta.logprobs
            ],
            "text_offset": delta.offsets,
        }


def _finite(entry: Logprob) -> float:
    return max(_LOWEST_LOGPROB, entry.logprob)
