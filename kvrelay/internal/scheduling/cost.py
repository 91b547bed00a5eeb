"""The time that a stretch of prompt takes, as nodes and routers both reckon it."""

import math
from typing import NamedTuple, Self

from kvrelay.v1.node_pb2 import CostModel


class Cost(NamedTuple):
    """The seconds for a step, for each of its tokens, and for each square of a position."""

    fixed: float
    linear: float
    squared: float

    @classmethod
    def of(cls, model: CostModel) -> Self:
        return cls(model.fixed_seconds, model.per_token_seconds, model.per_token_squared_seconds)

    def message(self) -> CostModel:
        return CostModel(
            fixed_seconds=self.fixed,
            per_token_seconds=self.linear,
            per_token_squared_seconds=self.squared,
        )

    def seconds(self, begin: int, end: int) -> float:
        """Predicts the time to compute positions [begin, end) when the KV before them is there."""
        fixed, linear, squared = self
        return fixed + (end - begin) * (linear + squared * (end + begin)) if end > begin else 0.0

    def tokens_within(self, seconds: float, begin: int) -> int:
        """Counts the positions from `begin` on that add at most `seconds` to a step."""
        slope = self.linear + 2 * self.squared * begin
        return int(2 * seconds / (slope + math.sqrt(slope * slope + 4 * self.squared * seconds)))
