"""`kvrelay serve --kv-cache-dtype int8` on real processes, against transformers."""

import os

import pytest

from tests.mesh.tiny import flags, prompt_of, spent
from tests.support.models.checkpoints import load_oracle, oracle_logprobs
from tests.support.serve import serve

_TWO_CPUS = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two ranks need two CPUs")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "sent"),
    [
        (["--disaggregate=always"], 299),
        pytest.param(["--prefill-nodes=0", "--tensor-parallel-size=2"], 0, marks=_TWO_CPUS),
    ],
    ids=["through the wire", "on two ranks"],
)
def test_more_tokens_fit_and_logprobs_stay_close(quick_model, layout, sent):
    prompt = prompt_of(300)
    with serve(quick_model, *flags(1024), "--kv-cache-dtype=int8", *layout) as mesh:
        _, before = spent(mesh)
        answer = mesh.generate(prompt, max_tokens=8)
        assert spent(mesh)[1] - before == sent  # in the prefill node's float32
        [decode] = [node for node in mesh.idle_nodes() if node["role"] == "decode"]
    assert decode["kv_tokens_total"] == 3616  # in rows of 18 bytes instead of 64
    expected = oracle_logprobs(load_oracle(quick_model), prompt, answer.tokens)
    chosen = [float(row[token]) for row, token in zip(expected, answer.tokens, strict=True)]
    assert [entry.chosen.logprob for entry in answer.logprobs] == pytest.approx(chosen, abs=0.1)
