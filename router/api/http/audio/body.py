"""The fields of a form that asks for a transcript."""

from typing import Literal, Self

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from router.api.http.base.unsupported import AUDIO, refuse_unsupported
from router.errors import InvalidRequest
from router.requests.transcription import TranscribeOptions

ResponseFormat = Literal["json", "text", "verbose_json", "srt", "vtt"]

_UNTIMED = ("json", "text")


class AudioBody(TranscribeOptions):
    file: str = Field(json_schema_extra={"format": "binary"})  # here for /docs. It is read apart
    response_format: ResponseFormat = "json"
    stream: bool = False
    # The route and the format set these two.
    translate: SkipJsonSchema[bool] = False
    timestamps: SkipJsonSchema[bool] = False

    @classmethod
    def read(cls, form: dict[str, list[str]], *, translate: bool) -> Self:
        """Validates a form's fields. An empty one is absent, and of repeats the last counts."""
        pairs = [(name.removesuffix("[]"), value) for name in form for value in form[name] if value]
        for name, value in pairs:
            refuse_unsupported({name: value}, AUDIO)
        fields = dict(pairs)
        is_timed = fields.get("response_format", "json") not in _UNTIMED
        body = cls.parse(fields | {"file": "", "translate": translate, "timestamps": is_timed})
        if body.stream and is_timed:
            message = "stream: A stream has only text, so response_format should be json or text."
            raise InvalidRequest(message, param="stream")
        return body
