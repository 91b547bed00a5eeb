"""What every front lets a client choose, whatever the prompt."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from router.requests.schema import FailFastList, Schema
from router.requests.structured import StructuredOutputs

TokenLimit = Annotated[int, Field(ge=1, lt=2**32)]
TokenLimitOrZero = Annotated[int, Field(ge=0, lt=2**32)]  # 0 only has the prompt computed
LogprobCount = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_ShortText = Annotated[str, Field(max_length=1024)]
Stops = Annotated[
    FailFastList[_ShortText], Field(max_length=256)
]  # each is searched for at every token
_Penalty = Annotated[float, Field(ge=-2, le=2)]

MAX_N = 128
LOWEST_PRIORITY = 2**31 - 1
Priority = Annotated[int, Field(ge=-(2**31), le=LOWEST_PRIORITY)]
_MAX_BIASES = 4096


class SamplingOptions(Schema):
    """Those for which a model can have defaults of its own."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**32)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)


class Options(SamplingOptions):
    model: str = ""  # empty means the served one
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: TokenLimit | None = None
    min_tokens: int = Field(0, ge=0, lt=2**32)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[Annotated[TokenId, Field(strict=False)], float] = Field({})
    structured_outputs: StructuredOutputs = StructuredOutputs()
    stop: Stops = Field([])
    stop_token_ids: FailFastList[TokenId] = Field([], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    top_logprobs: LogprobCount | None = None  # None asks for no logprobs at all
    echo: bool = False
    return_progress: bool = False  # a stream tells how far its prompt is
    add_special_tokens: bool | None = None  # by default, only where no template writes its own BOS
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # keeps the last; -1 is all that fit
    priority: Priority = 0
    cache_salt: _ShortText = ""

    @property
    def is_warming(self) -> bool:
        """Whether it only has a prompt computed for later, so that nobody waits for a token."""
        return self.max_tokens == 0 and self.priority == LOWEST_PRIORITY

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: Any) -> Any:
        """Counts the biases first. pydantic would count them only after it has checked them all."""
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise ValueError(f"Input should have at most {_MAX_BIASES} items")
        return biases

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop
