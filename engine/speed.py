"""A node's running estimate of its own speed."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from engine.graph.ops import OpCost, cost_of
from engine.graph.plan import Plan, StageKind
from engine.graph.program import Program
from kvrelay.internal.scheduling.cost import Cost

# Variances of the logarithms of a Cost's three terms. Most of it is common to them, since a
# busy or throttled machine slows everything alike.
_FIRST_COVARIANCE = 0.3**2 + np.diag([1.0, 0.15, 0.4]) ** 2
_DRIFT_PER_SECOND = 0.03**2 + np.diag([0.01, 0.004, 0.004]) ** 2
# Of one timing: a share of it, and the seconds by which the system may have held it up.
_NOISE_SHARE = 0.08
_NOISE_SECONDS = 0.01
# A timing this many standard deviations from its prediction is a surprise. It shows a new speed
# if it is long, or if the one before it was a surprise too.
_SURPRISE_DEVIATIONS = 2.5
_LONG_TIMING_SECONDS = 5
# A node that looks slow gets no work to prove otherwise, so while it idles a slowdown fades.
_FADE_SECONDS = 120


def flops(program: Program, plan: Plan) -> Cost:
    """Returns the arithmetic of a prompt, as a Cost in flops and not in seconds."""
    linear = 2 * _weights_read(program, plan, tokens=1)
    squared = 0.0
    for cost in _prompt_costs(program, plan):
        linear += cost.state_flops
        # A long prompt of n tokens has n * window pairs of a query and a key, or else n * n / 2.
        if cost.window:
            linear += cost.pair_flops * cost.window
        else:
            squared += cost.pair_flops / 2
    return Cost(0, linear, squared)


def first_guess(program: Program, plan: Plan, one: float, many: float, count: int) -> Cost:
    """Estimates a prompt's cost from two timed steps.

    `one` is the core-seconds of a step of one token, and `many` of `count` different tokens.
    """
    few, most = (_weights_read(program, plan, tokens) for tokens in (1, count))
    fixed = min(one * most / few, many / 2)  # mostly the reading of the weights
    per_flop = (many - fixed) / count / (2 * few)
    work = flops(program, plan)
    # The speedometer takes logarithms, so the last term is above 0 even if every layer slides.
    return Cost(fixed, per_flop * work.linear, per_flop * max(1, work.squared))


def guess_from_rates(
    program: Program, plan: Plan, step: float, per_linear_flop: float, per_attention_flop: float
) -> Cost:
    """Estimates a prompt's cost from the core-seconds of a flop, and of a step of one token."""
    work = flops(program, plan)
    in_linears = 2 * _weights_read(program, plan, tokens=1)
    linear = per_linear_flop * in_linears + per_attention_flop * (work.linear - in_linears)
    return Cost(step, linear, per_attention_flop * max(1, work.squared))


def _weights_read(program: Program, plan: Plan, tokens: int) -> float:
    """Counts the weights that a step reads, if its tokens choose their experts at random."""
    costs = _prompt_costs(program, plan)
    return sum(cost.weights * (1 - (1 - cost.used_share) ** tokens) for cost in costs)


def _prompt_costs(program: Program, plan: Plan) -> list[OpCost]:
    """Returns the cost of each op that a step runs when it samples nothing."""
    stages = [stage for stage in plan.stages if stage.kind is not StageKind.SAMPLES]
    return [cost_of(program.instructions[index]) for stage in stages for index in stage.ops]


class Speedometer:
    """Tracks the three terms of a prompt's Cost.

    It is a Kalman filter over their logarithms, which keeps them positive.
    It counts core-seconds, because lent cores come and go.
    """

    def __init__(
        self, guess: Cost, cores: Callable[[], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cores = cores
        self._clock = clock
        self._calibrated = guess.linear
        self._covariance = _FIRST_COVARIANCE
        self._surprise = 0.0  # the last timing's innovation, if it was one
        self._latest = guess, clock()  # one attribute, since other threads read it

    def cost(self) -> Cost:
        """Returns the estimate in seconds, on the cores that the node has now."""
        terms, _ = self._latest
        scale = self._recovery() / self._cores()
        return Cost(terms.fixed * scale, terms.linear * scale, terms.squared * scale)

    def core_cost(self) -> Cost:
        """Returns the estimate in core-seconds, as of the last timing."""
        return self._latest[0]

    def observe(self, spans: Sequence[tuple[int, int]], core_seconds: float) -> None:
        """Updates the estimate with one timing. `spans` are the [begin, end) of its positions."""
        recovery = self._recovery()
        seconds = core_seconds / self._cores()
        terms = np.array(self._latest[0]) * recovery
        parts = terms * [1, sum(b - a for a, b in spans), sum(b * b - a * a for a, b in spans)]
        shares = parts / parts.sum()
        covariance = self._covariance + _DRIFT_PER_SECOND * seconds + math.log(recovery) ** 2
        noise = _NOISE_SHARE**2 + (_NOISE_SECONDS / seconds) ** 2
        # Bounded, so that a process that was suspended does not look slow for long.
        innovation = np.clip(math.log(core_seconds / parts.sum()), -1, 1)
        deviation = math.sqrt(shares @ covariance @ shares + noise)
        surprise = innovation if abs(innovation) > _SURPRISE_DEVIATIONS * deviation else 0.0
        is_believed = surprise * self._surprise > 0 or seconds > _LONG_TIMING_SECONDS
        self._surprise = surprise
        if surprise and not is_believed:
            return
        covariance = covariance + surprise**2  # a new speed changes all three terms alike
        gain = covariance @ shares / (shares @ covariance @ shares + noise)
        self._covariance = covariance - np.outer(gain, shares @ covariance)
        self._latest = Cost(*(terms * np.exp(gain * innovation)).tolist()), self._clock()

    def _recovery(self) -> float:
        """Returns the factor, at most 1, by which a slowdown has faded since the last timing."""
        terms, at = self._latest
        faded = 1 - math.exp((at - self._clock()) / _FADE_SECONDS)
        return math.pow(min(1, self._calibrated / terms.linear), faded)
