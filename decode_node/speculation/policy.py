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


class Outlook(NamedTuple):
    """How a draft may go on. A list of them has the likeliest first."""

    chance: float  # that its tokens so far are all accepted
    hit_rate: float  # of each further token

    @property
    def next_chance(self) -> float:
        return self.chance * self.hit_rate


class Plan(NamedTuple):
    """A step in which drafting pays."""

    prices: Prices
    num_drafted: int  # streams to draft for, the likeliest first
    rate: float  # tokens a second that the step is expected to give
    saving: float  # seconds for each token

    def worth_drafting(self, outlooks: Sequence[Outlook], rows: int, max_depth: int) -> int:
        """Counts the drafts that are worth going on with, in a step that has `rows` so far.

        It looks `max_depth` tokens ahead, since a dear row may be followed by cheap ones.
        """
        if not outlooks or rows >= len(self.prices.target):
            return 0
        tokens, seconds = _options(self.prices, outlooks, rows, max_depth)
        profits = (tokens - self.rate * (seconds - self.prices.target[rows])).max(1)
        return int(profits.argmax()) + 1 if profits.max() > 0 else 0

    def worth_checking(self, chances: Sequence[float], rows: int) -> int:
        """Counts the drafted tokens that are worth a row, beside the streams' own `rows`.

        `chances` are those of all drafted tokens, the highest first.
        """
        seconds = self.prices.target[rows : rows + 1 + len(chances)]
        tokens = np.cumsum([0, *chances])[: len(seconds)]
        return int((tokens - self.rate * seconds).argmax())


def plan_step(
    prices: Prices, num_streams: int, hit_rates: Sequence[float], max_depth: int
) -> Plan | None:
    """Finds the best number of drafts. Returns None if none beats a plain step.

    `hit_rates` are those of the streams that could have a draft, the highest first.
    """
    if not hit_rates:
        return None
    outlooks = [Outlook(1, hit_rate) for hit_rate in hit_rates]
    tokens, seconds = _options(prices, outlooks, num_streams, max_depth)
    rates = ((num_streams + tokens) / seconds).max(1)
    rate = float(rates.max())
    plain_rate = num_streams / float(prices.target[num_streams])
    if rate < plain_rate * _LEAST_SPEED_UP:
        return None
    return Plan(prices, int(rates.argmax()) + 1, rate, 1 / plain_rate - 1 / rate)


def _options(
    prices: Prices, outlooks: Sequence[Outlook], rows: int, max_depth: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Prices each way to add d tokens to each of the first n drafts, in a step of `rows`.

    Returns two arrays of [n - 1, d - 1]: how many of those tokens should be accepted, and the
    seconds of drafting them and of the target's step. A step with too many rows takes for ever.
    """
    chances, hit_rates = np.array(outlooks).T[:, :, None]
    depths = np.arange(1, max_depth + 1)
    drafts = np.arange(1, len(outlooks) + 1)[:, None]
    tokens = (chances * hit_rates**depths).cumsum(0).cumsum(1)
    checking = np.append(prices.target, np.inf).take(rows + drafts * depths, mode="clip")
    return tokens, checking + prices.draft[drafts] * depths
