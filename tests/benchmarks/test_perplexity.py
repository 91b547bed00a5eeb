"""The figures of `benchmarks.perplexity`, against their definitions."""

import pytest
import torch

from benchmarks.perplexity.__main__ import figures
from benchmarks.perplexity.baseline import Baseline, write_baseline


def test_figures_from_a_stored_baseline_are_those_of_the_exact_logprobs(tmp_path):
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(2, 7, 101, generator=random)  # [piece, scored position, vocabulary]
    exact = logits.log_softmax(-1)
    ours = (logits + torch.randn(logits.shape, generator=random)).log_softmax(-1)
    pieces = torch.randint(101, (2, 16), generator=random)
    write_baseline(tmp_path / "baseline", pieces.tolist(), exact)

    measured = figures(Baseline.read(tmp_path / "baseline"), ours)
    loss = torch.nn.functional.nll_loss(ours.flatten(0, 1), pieces[:, -7:].flatten())
    expected = {
        "perplexity": loss.exp().item(),
        "kl_divergence": (exact.exp() * (exact - ours)).sum(-1).mean().item(),
        "same_top_token": (exact.argmax(-1) == ours.argmax(-1)).float().mean().item(),
    }
    assert measured == pytest.approx(expected, rel=1e-3)
