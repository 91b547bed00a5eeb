"""What `kvrelay bench` tells a mesh to add. Targets are 5 s and 100 ms."""

import pytest

from launcher.clients.bench.advice import Usage, advise
from launcher.clients.bench.outcome import Outcome, Targets

COUNTERS = "busy_seconds", "prompt_seconds", "waited_seconds", "exposed_transfer_seconds"


def node(role, step=0.01, **seconds):
    cost = {"fixed_seconds": step, "per_token_seconds": 0.001, "per_token_squared_seconds": 0}
    counters = {name: seconds.get(name.removesuffix("_seconds"), 0) for name in COUNTERS}
    return {"role": role, "address": role, "state": "ready", "cost": cost, **counters}


def request(ttft=1, gap=0.05, prompt=1000):
    arrivals = [ttft, ttft + gap]
    return Outcome(kind="rag", sent=0, arrivals=arrivals, prompt_tokens=prompt, output_tokens=2)


@pytest.mark.parametrize(
    ("each", "prefill", "decode", "expected"),
    [
        (request(), {}, {}, "none nothing"),
        (request(ttft=9, prompt=8000), {"waited": 90}, {}, "prefill cores"),
        (request(ttft=9), {"waited": 80, "prompt": 10}, {}, "prefill replicas"),
        (request(ttft=9), {"prompt": 10}, {"waited": 80, "busy": 50}, "decode replicas"),
        (request(ttft=9), {}, {"waited": 80, "busy": 50, "prompt": 40}, "prefill replicas"),
        (request(ttft=9), {"prompt": 10}, {"exposed_transfer": 80}, "link bandwidth"),
        (request(gap=0.3), {}, {"step": 0.2}, "decode cores"),
        (request(gap=0.3), {}, {"busy": 50}, "decode replicas"),
        (request(gap=0.3), {}, {"busy": 50, "prompt": 40}, "prefill replicas"),
    ],
)
def test_the_advice_follows_where_the_time_went(each, prefill, decode, expected):
    before = [node("prefill"), node("decode")]
    usage = Usage(before, [node("prefill", **prefill), node("decode", **decode)], 100)
    advice = advise([each] * 10, Targets(5, 0.1), usage)
    assert f"{advice.bottleneck} {advice.add}" == expected


@pytest.mark.parametrize(("status", "expected"), [(503, None), (400, None), (429, "prefill")])
def test_failures_are_never_called_headroom(status, expected):
    failed = Outcome(kind="rag", sent=0, error="no", status=status)
    usage = Usage([], [node("prefill", waited=9), node("decode")], 100)
    advice = advise([request()] * 4 + [failed], Targets(5, 0.1), usage)
    assert (advice and advice.bottleneck) == expected


def test_only_what_happened_in_the_run_counts_even_across_a_restart():
    before = [node("prefill", waited=500), node("decode", waited=500)]
    usage = Usage(before, [node("prefill", waited=502), node("decode", waited=7)], 100)
    assert [usage.grown("waited_seconds", role) for role in ("prefill", "decode")] == [2, 7]


@pytest.mark.parametrize(
    ("stalled", "prompt", "expected"), [(5, 5, "prefill"), (5, 0, "decode"), (1, 5, "none")]
)
def test_stalls_that_the_mean_gap_hides_are_named(stalled, prompt, expected):
    arrivals = [1 + 0.01 * index + 0.399 * (index > 50) for index in range(100)]
    stalls = Outcome(kind="chat", sent=0, arrivals=arrivals, output_tokens=100)
    usage = Usage([], [node("prefill"), node("decode", busy=50, prompt=prompt)], 100)
    advice = advise([stalls] * stalled + [request()] * (10 - stalled), Targets(5, 0.1), usage)
    assert advice.bottleneck == expected
    assert f"{stalled} of 10 streams stalled for longer, the worst for 409ms" in advice.reason
