"""A request to transcribe, as every front gives it."""

from pydantic import ConfigDict, Field

from router.requests.options import Priority
from router.requests.schema import Schema


class TranscribeOptions(Schema):
    model_config = ConfigDict(strict=False)  # a form's numbers are text

    model: str = ""  # empty means the first one that transcribes
    language: str = ""  # empty to detect it
    prompt: str = ""
    temperature: float = Field(0.0, ge=0, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    priority: Priority = 0
    translate: bool = False
    timestamps: bool = False
