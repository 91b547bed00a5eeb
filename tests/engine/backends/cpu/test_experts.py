"""The kernels of a mixture of experts against the reference, on every build."""

import os

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from engine.backends.cpu.crossovers import NEVER
from engine.backends.cpu.threads import start_pool
from engine.graph.program import Experts, Matrix
from tests.engine.harness import (
    PRECISIONS,
    UnevenColumns,
    both_methods,
    every_build,
    every_format,
    fastest_build_first,
    has_bf16_products,
    make_backend,
    one_op,
    randn,
    run,
)


def mixture(experts, chosen, width, hidden):
    def of(name, outputs, inputs):
        return Experts(tuple(Matrix(((f"{name}{e}", outputs),), inputs) for e in range(experts)))

    gate_up, down = of("gate_up", 2 * hidden, width), of("down", width, hidden)
    return one_op(lambda ops, x, routes: ops.experts(x, routes, gate_up, down), width, 2 * chosen)


def uneven_routes(rows, experts, chosen):
    """The last experts get most rows, and the first few or none."""
    numbers = (randn(rows, experts, seed=2) + torch.linspace(0, 4, experts)).topk(chosen).indices
    return torch.cat([numbers.float(), randn(rows, chosen, seed=3).softmax(1)], 1)


@every_build
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("experts", "count"), [(1, 1), (4, 4), (8, 2), (33, 1), (128, 8)])
def test_route(build, normalize, experts, count):
    logits = randn(21, experts) * 10.0 ** torch.linspace(-2, 3, 21)[:, None]
    logits[0], logits[10] = 0, logits[10].round()  # ties
    logits[1, 1:] = -torch.inf
    program = one_op(lambda ops, x: ops.route(x, count, normalize), experts)
    actual, expected = (run(name, program, [logits]) for name in (build, "reference"))
    assert_close(actual, expected, rtol=0, atol=1e-6)


@every_build
def test_nan_logits_route_to_distinct_experts(build):
    logits = randn(30, 6).where(randn(30, 6, seed=1) > 0, torch.nan)
    logits[0], logits[1] = torch.nan, torch.inf
    routes = run(build, one_op(lambda ops, x: ops.route(x, 4, True), 6), [logits])
    for numbers in routes[:, :4].tolist():
        assert len(set(numbers) & set(range(6))) == 4


@fastest_build_first
@every_format
@both_methods
@settings(max_examples=3)
@given(
    rows=st.integers(1, 60),
    experts=st.integers(3, 9),
    chosen=st.integers(1, 3),
    width=st.integers(40, 130),
    hidden=st.integers(40, 100),
)
@example(rows=1, experts=12, chosen=8, width=128, hidden=64)
@example(rows=401, experts=3, chosen=2, width=65, hidden=47)  # several blocks for one expert
def test_experts(build, format, crossover, rows, experts, chosen, width, hidden):
    program = mixture(experts, chosen, width, hidden)
    operands = [randn(rows, width), uneven_routes(rows, experts, chosen)]
    expected = run("reference", program, operands, precision=PRECISIONS[format])
    actual = run(build, program, operands, precision=PRECISIONS[format], crossover=crossover)
    # Inputs are rounded twice: to bytes, to bfloat16, to words or not at all.
    if format.is_blocks and format != "q8_0" and crossover != NEVER:
        allowed = 0.04 * 2**0.5  # the weights are rounded to bytes as well
    elif format.is_quantized:
        allowed = 0.04
    elif format == "float32" or crossover == NEVER:
        allowed = 1e-5
    else:
        allowed = 0.015 if format == "bfloat16" and has_bf16_products(build) else 1e-3
    assert ((actual - expected).norm(dim=1) <= allowed * expected.norm(dim=1)).all()


@every_build
@both_methods
@pytest.mark.parametrize(("rows", "width", "hidden"), [(1, 256, 256), (40, 320, 48)])
def test_each_rotated_expert_scales_its_own_inputs(build, crossover, rows, width, hidden):
    program = mixture(4, 2, width, hidden)
    operands = [randn(rows, width), uneven_routes(rows, 4, 2)]
    options = {"precision": PRECISIONS["rotated_int8"], "source": UnevenColumns()}
    expected = run("reference", program, operands, **options)
    actual = run(build, program, operands, crossover=crossover, **options)
    assert ((actual - expected).norm(dim=1) <= 0.04 * expected.norm(dim=1)).all()


@every_build
def test_the_sum_does_not_depend_on_the_threads(build):
    program, operands = mixture(8, 4, 96, 64), [randn(50, 96), uneven_routes(50, 8, 4)]
    alone = run(
        build, program, operands, pool=start_pool([min(os.sched_getaffinity(0))], pin=False)
    )
    for _ in range(5):
        assert torch.equal(run(build, program, operands), alone)


@every_build
@every_format
def test_a_bad_row_harms_no_other(build, format):
    program, x, routes = mixture(4, 2, 64, 32), randn(90, 64), uneven_routes(90, 4, 2)
    expected = run("reference", program, [x, routes], precision=PRECISIONS[format])
    x[3] = torch.nan
    routes[:4, 0] = torch.tensor([-1, 4, 1e30, torch.nan])
    actual = run(build, program, [x, routes], precision=PRECISIONS[format])
    assert ((actual - expected).norm(dim=1) <= 0.04 * expected.norm(dim=1))[4:].all()


def test_experts_of_different_shapes_are_refused():
    gate_up = Experts((Matrix((("a", 64),), 32), Matrix((("b", 32),), 32)))
    down = Experts((Matrix((("c", 32),), 32),) * 2)
    program = one_op(lambda ops, x, routes: ops.experts(x, routes, gate_up, down), 32, 2)
    with pytest.raises(ValueError, match="experts differ"):
        make_backend("portable", program)
