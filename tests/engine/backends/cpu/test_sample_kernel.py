"""The kernel that draws tokens against the reference, on every build."""

import numpy as np
import pytest
import torch

from engine.graph.batch import Batch, Entry, SamplingParams
from tests.engine.harness import every_build, one_op, randn, run


def sample(build, logits, draws):
    def record(ops, x):
        ops.sample(kept := ops.sample_rows(x))
        return kept

    batch = Batch([Entry([0], 0, [0], draw) for draw in draws])
    run(build, one_op(record, logits.shape[1]), [logits], batch)
    return batch.sampled


@every_build
@pytest.mark.parametrize("vocabulary", [1, 7, 1001])
def test_sample(build, vocabulary):
    draws = [
        SamplingParams(temperature, top_p, seed)
        for temperature in (0, 1e-9, 0.3, 1, 50)
        for top_p in (1e-6, 0.3, 0.9, 1)
        for seed in (0, 1, 2, 2**64 - 1)
    ]
    logits = 3 * randn(len(draws), vocabulary)
    assert sample(build, logits, draws).tolist() == sample("reference", logits, draws).tolist()


@every_build
@pytest.mark.parametrize("allowed", [1, 2, 30, 500])
def test_sample_among_masked_logits(build, allowed):
    draws = [
        SamplingParams(temperature, top_p, seed)
        for temperature in (0, 1e-9, 1, 50)
        for top_p in (1e-6, 0.47, 0.999999, 1)
        for seed in range(4)
    ]
    kept = randn(len(draws), 1001, seed=1).argsort() < allowed
    logits = (3 * randn(len(draws), 1001) - 200).where(kept, -torch.inf)
    tokens = sample(build, logits, draws).tolist()
    assert kept[range(len(draws)), tokens].all()
    assert tokens == sample("reference", logits, draws).tolist()


@every_build
def test_sample_stays_in_the_vocabulary_when_all_is_masked(build):
    tokens = sample(
        build,
        torch.full((3, 50), -torch.inf),
        [SamplingParams(), SamplingParams(1), SamplingParams(1, 0.5)],
    )
    assert all(0 <= token < 50 for token in tokens)


@every_build
def test_greedy_takes_the_first_of_equals_and_survives_nan(build):
    logits = torch.zeros(3, 50)
    logits[0, [37, 18, 21]] = 1
    logits[1:] = torch.nan
    tokens = sample(build, logits, [SamplingParams(), SamplingParams(), SamplingParams(1, 0.5)])
    assert tokens[0] == 18
    assert all(0 <= token < 50 for token in tokens)


@pytest.mark.parametrize("build", ["reference", "portable"])
def test_draws_follow_the_nucleus(build):
    count, odds = 4000, torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])
    draws = [SamplingParams(0.5, 0.8, seed) for seed in range(count)]
    tokens = sample(build, (odds.log() * 0.5).expand(count, -1), draws)
    shares = np.bincount(tokens, minlength=5) / count
    assert shares[[0, 2]].tolist() == [0, 0]
    assert shares[[1, 3, 4]] == pytest.approx([0.4 / 0.85, 0.3 / 0.85, 0.15 / 0.85], abs=0.025)
