"""Both methods of every format against the reference, and the choice between them."""

from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from engine.backends.cpu import crossovers
from engine.backends.cpu.crossovers import NEVER, best_crossover, find_crossovers
from engine.backends.cpu.fusion import fuse
from engine.graph.batch import Batch, Entry
from engine.graph.program import Matrix, Vector
from engine.graph.recorder import Ops
from engine.weights.disk_cache import DiskCache
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.rotated import quantize_rotated, rotate
from engine.weights.held import read_rounded
from engine.weights.sources.source import RandomWeights
from tests.engine.harness import (
    BUILDS,
    PRECISIONS,
    GivenWeights,
    UnevenColumns,
    awkward_rows,
    both_methods,
    every_build,
    every_format,
    fastest_build_first,
    has_bf16_products,
    one_op,
    randn,
    run,
)

rotated_formats = pytest.mark.parametrize("format", ["rotated_int8", "rotated_int4"])


def input_rounding(x, format, build, crossover):
    """Returns about the most by which a method rounds each input."""
    if format.is_rotated:  # to a 254th of four standard deviations
        return x.square().mean(1, keepdim=True).sqrt().expand_as(x) * 4 / 254
    if format.is_quantized:
        return x.abs().amax(1, keepdim=True).expand_as(x) / 254 + x.abs() * 2**-8
    if format == "float32" or crossover == NEVER:
        return x.abs() * 2e-6
    if format == "bfloat16" and has_bf16_products(build):
        return x.abs() * 2**-8
    return x.square().mean(1, keepdim=True).sqrt().expand_as(x) * 2**-11  # both sides, to words


@fastest_build_first
@every_format
@both_methods
@settings(max_examples=12)
@given(
    rows=st.integers(1, 20) | st.integers(1, 230),
    outputs=st.integers(1, 170),
    inputs=st.integers(1, 450),
    extras=st.booleans(),
)
@example(rows=1, outputs=960, inputs=576, extras=False)
@example(rows=40, outputs=70, inputs=2400, extras=True)
@example(rows=401, outputs=33, inputs=801, extras=True)
@example(rows=35, outputs=33, inputs=4900, extras=False)
def test_linear(build, format, crossover, rows, outputs, inputs, extras):
    matrix, bias = Matrix((("w", outputs),), inputs), Vector((("b", outputs),))

    def record(ops, padded, residual):
        x = padded.split(1, inputs)[1]
        return ops.linear(x, matrix, *((bias, residual) if extras else ()))

    program = one_op(record, inputs + 2, outputs)
    x = randn(rows, inputs)
    operands = [torch.nn.functional.pad(x, (1, 1), value=torch.nan), randn(rows, outputs, seed=1)]
    expected = run("reference", program, operands, precision=PRECISIONS[format])
    actual = run(build, program, operands, precision=PRECISIONS[format], crossover=crossover)

    # Each product's error is its share of the input's rounding. They add up like a random walk.
    weight = read_rounded(RandomWeights(), matrix, format)
    rounding = input_rounding(x, format, build, crossover)
    allowed = 4 * (rounding.square() @ weight.square().T).sqrt() + 2e-6
    assert ((actual - expected).abs() <= allowed).all()


def worst_error(build, crossover, format, matrix, source, x):
    """Returns a linear's worst error, as a share of the most that its product could be."""
    program = one_op(lambda ops, x: ops.linear(x, matrix), matrix.inputs)
    options = {"precision": PRECISIONS[format], "source": source}
    expected = run("reference", program, [x], **options)
    actual = run(build, program, [x], crossover=crossover, **options)
    weight = read_rounded(source, matrix, WeightFormat(format))
    most = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    return ((actual - expected).abs() / most.clamp(min=1e-20)).max()


@every_build
@both_methods
@rotated_formats
def test_an_outlier_does_not_coarsen_a_rotated_group(build, crossover, format):
    """Unrotated, it would round all the other inputs to zero."""
    x = randn(37, 576)
    x[:, 77] = 400
    matrix = Matrix((("w", 70),), 576)
    assert worst_error(build, crossover, format, matrix, UnevenColumns(), x) < 0.002


@every_build
@both_methods
@rotated_formats
def test_no_sum_of_bytes_overflows(build, crossover, format, monkeypatch):
    """Once rotated, inputs are equal and opposite to the weights, and both are at their limits."""
    ones = torch.ones(320)
    monkeypatch.setattr("engine.weights.held.input_scales", lambda *_: ones)
    rows = rotate(awkward_rows(320)) * quantize_rotated(randn(1, 320), 8, ones).input_scales
    matrix = Matrix((("w", len(rows)),), 320)
    x = torch.cat([rows, -rows])
    assert worst_error(build, crossover, format, matrix, GivenWeights(w=rows), x) < 0.015


@every_build
@both_methods
@pytest.mark.parametrize("format", ["int8", "q8_0", "q5_0", "q5_k", "q6_k", "iq4_xs", "mxfp4"])
def test_no_sum_of_unrotated_codes_overflows(build, crossover, format):
    rows = awkward_rows(256)
    matrix = Matrix((("w", len(rows)),), 256)
    x = torch.cat([rows, -rows])
    assert worst_error(build, crossover, format, matrix, GivenWeights(w=rows), x) < 0.015


@every_build
@both_methods
@pytest.mark.parametrize("format", ["float16", "rotated_int8", "rotated_int4", "q8_0", "q4_k"])
def test_a_nan_among_the_inputs_reaches_the_outputs(build, crossover, format):
    program = one_op(lambda ops, x: ops.linear(x, Matrix((("w", 5),), 448)), 448)
    x = randn(7, 448)
    x[range(7), range(3, 448, 64)] = torch.nan
    assert run(build, program, [x], precision=PRECISIONS[format], crossover=crossover).isnan().all()


@every_build
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_no_sum_of_words_overflows(build, size):
    rows = torch.cat([awkward_rows(320), torch.eye(320)[:5]])
    matrix = Matrix((("w", len(rows)),), 320)
    x = torch.cat([rows, -rows]) * size
    assert worst_error(build, 0, "float16", matrix, GivenWeights(w=rows), x) < 5e-4


@every_build
@both_methods
@pytest.mark.parametrize("format", ["bfloat16", "rotated_int8"])
@pytest.mark.parametrize(
    ("gate", "rows", "width"),
    [(Ops.silu_mul, 1, 48), (Ops.gelu_mul, 70, 256), (Ops.silu_mul, 45, 80), (Ops.gelu_mul, 9, 21)],
)
def test_a_gated_linear_is_the_two_ops_apart(build, crossover, format, gate, rows, width):
    """The width of 256 gives the result the buffer of the input."""
    matrix, bias = Matrix((("w", 2 * width),), 256), Vector((("b", 2 * width),))

    def record(ops, x, apart):
        both = ops.linear(ops.scale_add(x, 1), matrix, bias)
        both = ops.scale_add(both, 1) if apart else both
        return ops.scale_add(gate(ops, *both.split(width, width)), 1)

    fused, apart = (one_op(partial(record, apart=apart), 256) for apart in (False, True))
    assert [call.op for call in fuse(fused)].count("gated_linear") == 1
    x, options = [randn(rows, 256)], {"precision": PRECISIONS[format], "crossover": crossover}
    assert_close(run(build, fused, x, **options), run(build, apart, x, **options))


@every_build
@every_format
def test_embed(build, format):
    table = Matrix((("table", 77),), 301, sensitive=format.is_rotated)
    program = one_op(lambda ops: ops.embed(table))
    batch = Batch([Entry(range(76, -1, -1), 0, [0, 0, 0])])
    actual, expected = (
        run(name, program, [], batch, precision=PRECISIONS[format]) for name in (build, "reference")
    )
    assert_close(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([3, 2, 1.2, 0.9, 0.7], 16),
        ([0.5], 2),
        ([2, 1.5, 1.2, 1.1, 1.05, 1.05, 1.05], NEVER),
        ([1, 0.99, 1, 0.99, 1, 0.99, 0.99], NEVER),  # equals, and noise
        ([2, 0.9, 1.5, 1.2, 0.9, 0.9, 0.9], 32),  # one lucky timing
    ],
)
def test_the_crossover_is_where_the_second_method_starts_to_win(ratios, expected):
    timings = iter(ratios)
    assert best_crossover(lambda rows: next(timings)) == expected


def test_methods_are_timed_once_and_the_answer_is_kept(tmp_path, monkeypatch):
    formats = [WeightFormat.ROTATED_INT4, WeightFormat.FLOAT32]
    cache = DiskCache(tmp_path, 2**20)
    found = find_crossovers(formats, BUILDS[0], cache)
    assert list(found) == ["rotated_int4"]

    monkeypatch.setattr(crossovers, "best_crossover", lambda ratio_at: 7)
    assert find_crossovers(formats, BUILDS[0], cache) == found
    assert find_crossovers(formats, BUILDS[0], DiskCache(tmp_path / "full", 0)) == {
        "rotated_int4": 7
    }
