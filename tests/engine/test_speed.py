import random

import pytest

from engine.graph.plan import Plan
from engine.models import record_model
from engine.speed import Speedometer, first_guess, flops, guess_from_rates
from kvrelay.internal.scheduling.cost import Cost
from tests.support.models.checkpoints import TINY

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


def test_short_prompts_show_a_slowdown_of_long_ones_too():
    rig = Rig(TRUE)
    rig.speed.observe([(0, 6000)], TRUE.seconds(0, 6000))
    for _ in range(3):
        rig.speed.observe([(0, 300)], 2 * TRUE.seconds(0, 300))
    assert rig.ratios() == pytest.approx([2] * 3, rel=0.1)


def test_one_short_timing_that_was_held_up_changes_nothing():
    rig = Rig(TRUE)
    rig.serve(30)
    before = rig.ratios()
    rig.speed.observe([(0, 300)], 2 * TRUE.seconds(0, 300))
    assert rig.ratios() == before


@pytest.mark.parametrize("begin", [0, 50_000])
def test_tokens_within_is_the_inverse_of_seconds(begin):
    count = TRUE.tokens_within(0.5, begin)
    assert TRUE.seconds(begin, begin + count) <= 0.52 < TRUE.seconds(begin, begin + count + 1)


def planned(model_type, **config):
    _, program = record_model(TINY | {"model_type": model_type} | config)
    return program, Plan(program)


def test_a_token_costs_only_its_own_experts_but_a_step_reads_them_all():
    attention, expert, router = 64 * (64 + 32 + 32 + 64), 3 * 64 * 144, 64 * 8
    model = planned("mixtral", num_local_experts=8, num_experts_per_tok=2)
    active, stored = (attention + router + n * expert for n in (2, 8))
    assert flops(*model) == pytest.approx((0, 3 * 2 * active, 3 * 2 * 64))
    guess = first_guess(*model, one=1, many=20, count=64)
    assert guess.fixed == pytest.approx(stored / active)
    assert guess.fixed + 64 * guess.linear == pytest.approx(20)


def test_a_prefill_node_is_not_charged_for_layers_that_store_no_kv():
    kinds = ["sliding_attention", "full_attention"]
    sizes = {"hidden_size_per_layer_input": 0, "head_dim": 16, "global_head_dim": 32}
    program, plan = planned(
        "gemma4_text", num_hidden_layers=6, layer_types=kinds * 3, num_kv_shared_layers=4, **sizes
    )
    stored = flops(*planned("gemma4_text", num_hidden_layers=2, layer_types=kinds, **sizes))
    next_queries = 2 * 64 * 64
    expected = stored._replace(linear=stored.linear + next_queries)
    assert flops(program, plan.without_shared_layers()) == expected
    program, plan = planned("llama")
    assert plan.without_shared_layers().stages == plan.stages


def test_a_window_makes_attention_linear():
    full, sliding = (planned("mistral", sliding_window=window) for window in (None, 100))
    assert flops(*sliding) == (0, flops(*full).linear + 3 * 4 * 64 * 100, 0)
    assert first_guess(*sliding, one=1, many=20, count=64).squared > 0


@pytest.mark.parametrize("window", [None, 100])
def test_linears_and_attention_each_count_at_their_own_rate(window):
    model = planned("mistral", sliding_window=window)
    in_linears = flops(*planned("mistral", sliding_window=None)).linear
    attention = flops(*model).seconds(0, 1000) - 1000 * in_linears
    guess = guess_from_rates(*model, step=7, per_linear_flop=1, per_attention_flop=3)
    assert guess.seconds(0, 1000) == pytest.approx(7 + 1000 * in_linears + 3 * attention, rel=0.01)
