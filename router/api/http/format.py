"""What an endpoint needs to write its answer. Plain dicts, since one is built for every token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from pydantic_core import to_json

from router.answers.delta import Delta
from router.answers.generation import Generation
from router.api.http.bodies import Body
from router.errors import ApiError
from router.model.served_model import Model
from router.requests.schema import Json

B = TypeVar("B", bound=Body)


class ReplyFormat(ABC, Generic[B]):
    """Writes one answer, whole or as server-sent events."""

    def __init__(self, model: Model, generation: Generation, body: B) -> None:
        self.model = model
        self.generation = generation
        self.body = body

    @abstractmethod
    def whole(self, answers: Sequence[Delta]) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> str: ...

    @abstractmethod
    def last_events(self) -> str: ...

    @abstractmethod
    def error_event(self, error: ApiError) -> str: ...


def encode(content: Json) -> bytes:
    """In ASCII, since some clients split lines at U+2028 and U+0085 too.

    JSON has no NaN or infinity, though a model's arguments or a client's own tools may hold one.
    """
    return to_json(content, ensure_ascii=True, inf_nan_mode="null")


def event(content: Json) -> str:
    return f"data: {encode(content).decode()}\n\n"


def named_event(name: str, content: Json) -> str:
    return f"event: {name}\n{event({'type': name, **content})}"
