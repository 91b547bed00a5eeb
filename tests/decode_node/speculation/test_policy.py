"""What is learnt of times and chances, and the depth that follows from them."""

import random

import numpy as np
import pytest

from decode_node.speculation.acceptance import Acceptance, HitRate
from decode_node.speculation.policy import Outlook, Prices, plan_step
from decode_node.speculation.step_times import StepTimes
from kvrelay.internal.scheduling.cost import Cost

ROWS = np.arange(49)
# Four rows hide behind the reading of the weights.
PRICES = Prices(target=np.maximum(100, 25 * ROWS), draft=4 + ROWS)


def test_a_plan_has_the_rate_of_the_best_depth():
    plan = plan_step(PRICES, 1, [0.75], max_depth=7)
    assert plan.rate == pytest.approx((1 + 0.75 + 0.75**2 + 0.75**3) / (100 + 3 * 5))


def test_drafting_stops_for_a_large_batch_a_poor_draft_or_a_slow_one():
    assert plan_step(PRICES, 2, [0.75] * 2, 7).num_drafted == 2
    assert plan_step(PRICES, 3, [0.9, 0.5, 0.5], 7).num_drafted == 1
    assert not plan_step(PRICES, 16, [0.95] * 16, 7)
    assert not plan_step(PRICES, 48, [1.0] * 32, 7)
    assert not plan_step(PRICES, 1, [0.08], 7)
    assert not plan_step(PRICES._replace(draft=80 + ROWS), 1, [0.75], 7)


def test_a_dear_row_needs_a_likelier_token():
    plan = plan_step(PRICES, 1, [0.75], 7)
    assert [plan.worth_drafting([Outlook(c, 0.5)], 2, 5) for c in (0.2, 0.4)] == [0, 1]
    assert [plan.worth_drafting([Outlook(1, h)], 4, 3) for h in (0.6, 0.8)] == [0, 1]
    assert [plan.worth_drafting([Outlook(1, 1)], rows, 3) for rows in (48, 49)] == [0, 0]
    assert plan.worth_checking([0.9, 0.8, 0.5, 0.4], rows=1) == 3
    assert plan.worth_checking([0.9, 0.8, 0.7, 0.7], rows=1) == 4
    assert plan.worth_checking([0.9], rows=48) == 0


def test_a_dear_row_is_worth_the_cheap_ones_after_it():
    plan = plan_step(PRICES._replace(target=np.where(ROWS > 2, 140, 100)), 1, [0.75], 7)
    assert [plan.worth_drafting([Outlook(0.8, 0.75)], 2, depth) for depth in (1, 6)] == [0, 1]


def test_step_times_learn_a_kernels_tiles_and_follow_the_machine():
    times, rng = StepTimes(lambda: Cost(0.05, 0.01, 0), 48), random.Random(0)
    tiled = np.array([0, 1, 1, 1, 1, 1.6, 1.6, 1.6, 1.6]) / 10
    for _ in range(300):
        rows = rng.randint(1, 8)
        times.observe(rows, tiled[rows] * rng.uniform(0.95, 1.05))
    assert times.seconds()[1:9] == pytest.approx(tiled[1:], rel=0.08)
    for _ in range(15):
        times.observe(2, 2 * tiled[2])
    assert times.seconds()[1:9] == pytest.approx(2 * tiled[1:], rel=0.15)


def test_a_size_that_once_looked_slow_is_tried_again():
    times = StepTimes(lambda: Cost(0.1, 0.01, 0), 48)

    def plan():
        return plan_step(Prices(times.seconds(), np.full(2, 0.005)), 1, [0.7], 3)

    for _ in range(30):
        for rows, seconds in enumerate([0.1, 0.3, 0.4, 0.5], 1):
            times.observe(rows, seconds)
    assert not plan()
    for _ in range(500):
        times.observe(1, 0.1)
    assert plan()


def test_chances_are_learnt_for_each_level_of_confidence():
    acceptance = Acceptance()
    for step in range(400):
        acceptance.observe(1.0, hit=step % 4 == 0)
        acceptance.observe(0.0, hit=True)
    assert acceptance.chance(0.95) == pytest.approx(0.25, abs=0.03)
    assert acceptance.chance(0.05) > 0.95


def test_a_stream_whose_drafts_failed_is_tried_again():
    hit_rate = HitRate(0.7)
    for _ in range(50):
        hit_rate.observe(False)
    assert not plan_step(PRICES, 1, [hit_rate.value], 7)
    for _ in range(100):
        hit_rate.recover()
    assert plan_step(PRICES, 1, [hit_rate.value], 7)
