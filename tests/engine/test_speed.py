import random

import pytest

from engine.speed import Speedometer
from kvrelay.internal.cost import Cost

TRUE = Cost(0.02, 0.003, 4e-7)  # core-seconds


class Rig:
    def __init__(self, guess):
        self.now, self.cores, self.rng = 0.0, 1, random.Random(0)
        self.speed = Speedometer(guess, lambda: self.cores, lambda: self.now)

    def serve(self, count, slowdown=1):
        for _ in range(count):
            begin, new = self.rng.choice([0, 0, 3000]), self.rng.choice([40, 300, 2000, 6000])
            seconds = TRUE.seconds(begin, begin + new) * slowdown * self.rng.uniform(0.95, 1.05)
            self.speed.observe([(begin, begin + new)], seconds)

    def ratios(self):
        spans = [(0, 100), (0, 8000), (8000, 8100)]
        return [self.speed.cost().seconds(*span) / TRUE.seconds(*span) for span in spans]


def test_a_guess_of_the_wrong_size_and_shape_is_corrected():
    rig = Rig(Cost(0.01, 0.002, 8e-7))
    rig.serve(30)
    assert rig.ratios() == pytest.approx([1] * 3, abs=0.1)


def test_a_lent_core_halves_the_cost_at_once():
    rig = Rig(TRUE)
    rig.cores = 2
    assert rig.ratios() == pytest.approx([0.5] * 3)


def test_a_slowdown_is_learnt_in_a_few_requests_and_fades_while_idle():
    rig = Rig(TRUE)
    rig.serve(30)
    rig.serve(6, slowdown=3)
    assert rig.ratios() == pytest.approx([3] * 3, rel=0.2)
    rig.now += 600
    assert rig.ratios() == pytest.approx([1] * 3, rel=0.2)


@pytest.mark.parametrize("begin", [0, 50_000])
def test_tokens_within_is_the_inverse_of_seconds(begin):
    count = TRUE.tokens_within(0.5, begin)
    assert TRUE.seconds(begin, begin + count) <= 0.52 < TRUE.seconds(begin, begin + count + 1)
