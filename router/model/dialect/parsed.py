"""What a parser finds in a model's output."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class CallDelta:
    """A call's arguments join to a JSON object, unless the model broke it or was cut off."""

    index: int
    id: str | None  # on a call's first delta only, like the name
    name: str | None
    arguments: str


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)
