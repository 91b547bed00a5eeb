"""Whether drafting pays in a step, and how far. Pure functions of chances and measured times.

The aim is the most tokens a second. At a rate of r tokens a second, t seconds are worth r * t
tokens. So a drafted token pays if its chance of being accepted is above r times what it costs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Times and chances are estimates, and a draft model must first catch up with its streams.
_LEAST_SPEED_UP = 1.05


class Prices(NamedTuple):
    """The seconds that a step of each model takes, by its number of rows."""

    target: NDArray[np.float64]
    draft: NDArray[np.float64]


class Plan(NamedTuple):
    """A step in which drafting pays."""

    prices: Prices
    num_drafted: int  # streams to draft for, the likeliest first
    rate: float  # tokens a second that the step is expected to give
    saving: float  # seconds for each token

    def worth_drafting(self, chances: Sequence[float], rows: int) -> int:
        """Counts the drafts that are worth one more token, in a step that has `rows` so far.

        `chances` are those of each draft's next token, the highest first.
        """
        return self._best_count(chances, self.prices.target[rows:], self.prices.draft)

    def worth_checking(self, chances: Sequence[float], rows: int) -> int:
        """Counts the drafted tokens that are worth a row, beside the streams' own `rows`.

        `chances` are those of all drafted tokens, the highest first.
        """
        return self._best_count(chances, self.prices.target[rows:], None)

    def _best_count(
        self,
        chances: Sequence[float],
        checking: NDArray[np.float64],
        drafting: NDArray[np.float64] | None,
    ) -> int:
        best = 0
        best_profit = 0.0
        tokens = 0.0
        for count, chance in enumerate(chances[: len(checking) - 1], 1):
            tokens += chance
            seconds = checking[count] - checking[0] + (0 if drafting is None else drafting[count])
            profit = tokens - self.rate * seconds
            if profit > best_profit:
                best = count
                best_profit = profit
        return best


def plan_step(
    prices: Prices, num_streams: int, hit_rates: Sequence[float], max_depth: int
) -> Plan | None:
    """Tries each number of drafts at each depth. Returns None if none beats a plain step.

    `hit_rates` are those of the streams that could have a draft, the highest first.
    """
    if not hit_rates:
        return None
    # These are [drafts, depth].
    depths = np.arange(1, max_depth + 1)
    drafts = np.arange(1, len(hit_rates) + 1)[:, None]
    tokens = num_streams + np.power.outer(hit_rates, depths).cumsum(0).cumsum(1)
    rows = num_streams + drafts * depths
    seconds = prices.target.take(rows, mode="clip") + prices.draft[drafts] * depths
    rates = np.where(rows < len(prices.target), tokens / seconds, 0)

    rate = float(rates.max())
    plain_rate = num_streams / float(prices.target[num_streams])
    if rate < plain_rate * _LEAST_SPEED_UP:
        return None
    return Plan(prices, int(rates.argmax()) // max_depth + 1, rate, 1 / plain_rate - 1 / rate)
