"""A node's running estimate of its own speed."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from engine.ops.plan import Plan, StageKind
from engine.ops.program import Matrix, Program
from kvrelay.internal.cost import Cost

# Variances of the logarithms of a Cost's three terms. Most of the doubt is common to them, since a
# busy or throttled machine slows everything alike.
_FIRST_DOUBT = 0.3**2 + np.diag([1.0, 0.15, 0.4]) ** 2
_DRIFT_PER_SECOND = 0.03**2 + np.diag([0.01, 0.004, 0.004]) ** 2
# Of one timing: a share of it, and the seconds by which the system may have held it up.
_NOISE_SHARE, _NOISE_SECONDS = 0.08, 0.01
# A node that looks slow gets no work to prove otherwise, so while it idles a slowdown fades.
_FADE_SECONDS = 120


def first_guess(program: Program, plan: Plan, one: float, many: float, count: int) -> Cost:
    """From the core-seconds of a step of one token, and of `count` tokens."""
    per_token = [s for s in plan.stages if s.kind is not StageKind.SAMPLES]
    instructions = [program.instructions[i] for stage in per_token for i in stage.ops]
    weights = [a for i in instructions if i.op == "linear" for a in i.args]
    linear_flops = sum(2 * w.outputs * w.inputs for w in weights if isinstance(w, Matrix))
    # Two products for each of the n * n / 2 pairs.
    squared_flops = sum(2 * i.reads[0].width for i in instructions if i.op == "attention")
    fixed = min(one, many / 2)  # mostly the reading of the weights
    linear = (many - fixed) / count
    return Cost(fixed, linear, linear * squared_flops / linear_flops)


class Speedometer:
    """A Kalman filter over the logarithms of the terms, which so stay positive.

    It counts core-seconds, because lent cores come and go.
    """

    def __init__(
        self, guess: Cost, cores: Callable[[], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cores = cores
        self._clock = clock
        self._calibrated = guess.linear
        self._doubt = _FIRST_DOUBT
        self._latest = guess, clock()  # one attribute, since other threads read it

    def cost(self) -> Cost:
        """In seconds, on the cores that the node has now."""
        terms, scale = self._latest[0], self._recovery() / self._cores()
        return Cost(terms.fixed * scale, terms.linear * scale, terms.squared * scale)

    def observe(self, spans: Sequence[tuple[int, int]], core_seconds: float) -> None:
        """Notes that these [begin, end) of positions, computed together, took so long."""
        recovery, seconds = self._recovery(), core_seconds / self._cores()
        terms = np.array(self._latest[0]) * recovery
        parts = terms * [1, sum(b - a for a, b in spans), sum(b * b - a * a for a, b in spans)]
        shares = parts / parts.sum()
        doubt = self._doubt + _DRIFT_PER_SECOND * seconds + math.log(recovery) ** 2
        noise = _NOISE_SHARE**2 + (_NOISE_SECONDS / seconds) ** 2
        gain = doubt @ shares / (shares @ doubt @ shares + noise)
        # Bounded, so that a process that was suspended does not look slow for long.
        surprise = np.clip(math.log(core_seconds / parts.sum()), -1, 1)
        self._doubt = doubt - np.outer(gain, shares @ doubt)
        self._latest = Cost(*(terms * np.exp(gain * surprise)).tolist()), self._clock()

    def _recovery(self) -> float:
        """The factor, at most 1, by which the time since the last timing has cut a slowdown."""
        terms, at = self._latest
        faded = 1 - math.exp((at - self._clock()) / _FADE_SECONDS)
        return math.pow(min(1, self._calibrated / terms.linear), faded)
