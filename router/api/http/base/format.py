"""What an endpoint needs to write its answer. Plain dicts, since one is built for every token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from pydantic_core import to_json

from router.answers.delta import Delta
from router.answers.generation import Generation
from router.api.http.base.bodies import Body
from router.errors import ApiError
from router.model.served_model import Model
from router.requests.schema import Json

B = TypeVar("B", bound=Body)

_ITEMS_PER_CALL = 512


class ReplyFormat(ABC, Generic[B]):
    """Writes one answer, whole or as server-sent events."""

    def __init__(self, model: Model, generation: Generation, body: B) -> None:
        self.model = model
        self.generation = generation
        self.body = body

    @abstractmethod
    def whole(self, answers: Sequence[Delta]) -> Json:
        """Returns the body of a reply that is not streamed, from each choice's whole answer."""

    @abstractmethod
    def events(self, delta: Delta) -> str:
        """Returns the events that stream one delta."""

    @abstractmethod
    def progress_events(self, fields: Json) -> str:
        """Returns an event that adds nothing to the answer, with these fields in it."""

    @abstractmethod
    def last_events(self) -> str:
        """Returns the events that end a stream once every choice has finished."""

    @abstractmethod
    def error_event(self, error: ApiError) -> str:
        """Returns the events that end a stream which has begun, and then failed."""


def encode(content: Any) -> bytes:
    """Writes JSON in ASCII, since some clients split lines at U+2028 and U+0085 too.

    NaN and infinity become null. JSON has neither, though a model's arguments or a client's own
    tools may hold one.
    """
    return to_json(content, ensure_ascii=True, inf_nan_mode="null")


def encode_long(content: Any) -> bytes:
    """Returns the same as `encode`, from many short calls, since each call holds the GIL."""
    if isinstance(content, dict):
        fields = (encode(name) + b":" + encode_long(value) for name, value in content.items())
        return b"{%s}" % b",".join(fields)
    if not isinstance(content, list):
        return encode(content)
    if content and isinstance(content[0], dict) and "index" in content[0]:  # the choices
        return b"[%s]" % b",".join(map(encode_long, content))
    starts = range(0, len(content), _ITEMS_PER_CALL)
    return b"[%s]" % b",".join(encode(content[at : at + _ITEMS_PER_CALL])[1:-1] for at in starts)


def event(content: Json) -> str:
    return f"data: {encode(content).decode()}\n\n"


def named_event(name: str, content: Json) -> str:
    return f"event: {name}\n{event({'type': name, **content})}"
