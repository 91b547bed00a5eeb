import statistics

import pytest

from benchmarks.simulator.costs import Speeds, Wire
from benchmarks.simulator.mesh import Mesh, simulate
from benchmarks.simulator.traffic import TRAFFIC, Request
from engine.graph.cache_layout import CacheLayout
from kvrelay.internal.scheduling.cost import Cost
from router.mesh.routing.candidate import Rules
from tests.engine.harness import slow_but

SPEEDS, WIRE = (
    Speeds(Cost(0.01, 0.001, 0), step=0.01, row=0.001, context=0),
    Wire(CacheLayout.full(10), 10_000),
)


def test_a_lone_request_takes_the_sum_of_its_parts_and_a_repeat_only_a_step():
    mesh = Mesh([SPEEDS], [SPEEDS], WIRE, Rules("always"), routers=2)
    first, again = simulate(mesh, [Request(at, ((1, 961),), output=100) for at in (1, 9)], 9)
    assert first.ttft == pytest.approx(0.97 + 0.00096 + 0.01 + 0.01)
    assert (first.mean_gap, again.ttft) == pytest.approx((0.01, 0.01))


@pytest.mark.parametrize(("link_seconds", "expected"), [(0, 4.0), (0.002, 16.0)])
def test_a_chain_takes_as_long_as_one_link_or_its_slowest_transfer(link_seconds, expected):
    # The router takes every link for a fast one. The last one sends 8,000 tokens either way.
    wire = WIRE._replace(bytes_per_second=10_000 / (link_seconds or 1e-9))
    mesh = Mesh([SPEEDS] * 2, [SPEEDS], wire, Rules("always", max_chain=2), routers=1)
    (outcome,) = simulate(mesh, [Request(1, ((1, 8001),), output=1)], 99)
    assert outcome.links == 2
    assert outcome.ttft >= expected
    assert link_seconds or outcome.ttft == pytest.approx(outcome.predicted, rel=0.02)


@pytest.mark.parametrize("kind", slow_but(TRAFFIC, ["rag"]))
def test_on_unequal_nodes_predictions_hold_and_beat_the_plain_policies(kind):
    def run(policy):
        nodes = [SPEEDS, SPEEDS.times(1 / 3)] * 2
        mesh = Mesh(nodes, nodes, WIRE, Rules("always", policy), routers=2)
        return simulate(mesh, TRAFFIC[kind].trace({"rag": 0.6}.get(kind, 2.5), 60), 1000)

    ours, *others = (run(policy) for policy in ("ttft", "round-robin", "least-requests"))
    assert statistics.median(abs(o.predicted - o.ttft) / o.ttft for o in ours) < 0.1
    for other in others:
        assert sum(o.ttft for o in ours) < 0.9 * sum(o.ttft for o in other)
