"""A node's running estimate of its own speed."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from engine.graph.plan import Plan, StageKind
from engine.graph.program import Experts, Program, Value
from kvrelay.internal.scheduling.cost import Cost

# Variances of the logarithms of a Cost's three terms. Most of the doubt is common to them, since a
# busy or throttled machine slows everything alike.
_FIRST_DOUBT = 0.3**2 + np.diag([1.0, 0.15, 0.4]) ** 2
_DRIFT_PER_SECOND = 0.03**2 + np.diag([0.01, 0.004, 0.004]) ** 2
# Of one timing: a share of it, and the seconds by which the system may have held it up.
_NOISE_SHARE, _NOISE_SECONDS = 0.08, 0.01
# A node that looks slow gets no work to prove otherwise, so while it idles a slowdown fades.
_FADE_SECONDS = 120


def flops(program: Program, plan: Plan) -> Cost:
    """The arithmetic of a prompt, in place of its seconds."""
    linear, squared = 2 * _weights_read(program, plan, tokens=1), 0
    for attention in (each for each in program.instructions if each.op == "attention"):
        # Two products for each pair: n * window pairs in a long prompt, or else n * n / 2.
        width, window = attention.reads[0].width, attention.args[-1]
        if isinstance(window, int) and window:
            linear += 4 * width * window
        else:
            squared += 2 * width
    return Cost(0, linear, squared)


def first_guess(program: Program, plan: Plan, one: float, many: float, count: int) -> Cost:
    """From the core-seconds of a step of one token, and of `count` different tokens."""
    few, most = (_weights_read(program, plan, tokens) for tokens in (1, count))
    fixed = min(one * most / few, many / 2)  # mostly the reading of the weights
    per_flop = (many - fixed) / count / (2 * few)
    work = flops(program, plan)
    # The speedometer takes logarithms, so the last term is above 0 even if every layer slides.
    return Cost(fixed, per_flop * work.linear, per_flop * max(1, work.squared))


def _weights_read(program: Program, plan: Plan, tokens: int) -> float:
    """By a step that samples nothing, if tokens choose experts at random."""
    stages = [stage for stage in plan.stages if stage.kind is not StageKind.SAMPLES]
    total = 0.0
    for instruction in (program.instructions[i] for stage in stages for i in stage.ops):
        weights = sum(matrix.outputs * matrix.inputs for matrix in instruction.matrices)
        match instruction.op, instruction.args:
            case "linear", _:
                total += weights
            case "experts", (_, Value() as routes, Experts() as experts, _):
                idle = 1 - routes.width / 2 / len(experts.matrices)
                total += weights * (1 - idle**tokens)
    return total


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
