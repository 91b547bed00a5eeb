"""Every kernel against the reference, on every build that this machine can run."""

from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from engine.backends.cpu.fusion import fuse
from engine.backends.cpu.packed_model import precision_on
from engine.graph.batch import Batch, Entry
from engine.graph.program import Matrix, Vector
from engine.graph.recorder import Ops
from engine.weights.formats.precision import round_to
from engine.weights.formats.rotation import ROTATED_INT8
from engine.weights.sources.source import RandomWeights
from tests.engine.harness import (
    BUILDS,
    PRECISIONS,
    ROTATED,
    every_build,
    every_format,
    fastest_build_first,
    has_bf16_products,
    one_op,
    randn,
    run,
)


@fastest_build_first
@every_format
@settings(max_examples=25)
@given(
    rows=st.integers(1, 20) | st.integers(1, 230),
    outputs=st.integers(1, 170),
    inputs=st.integers(1, 450),
    extras=st.booleans(),
)
@example(rows=1, outputs=960, inputs=576, extras=False)
@example(rows=40, outputs=70, inputs=2400, extras=True)
@example(rows=401, outputs=33, inputs=801, extras=True)
def test_linear(build, format, rows, outputs, inputs, extras):
    matrix, bias = Matrix((("w", outputs),), inputs), Vector((("b", outputs),))

    def record(ops, padded, residual):
        x = padded.split(1, inputs)[1]
        return ops.linear(x, matrix, *((bias, residual) if extras else ()))

    program = one_op(record, inputs + 2, outputs)
    x = randn(rows, inputs)
    operands = [torch.nn.functional.pad(x, (1, 1), value=torch.nan), randn(rows, outputs, seed=1)]
    expected = run("reference", program, operands, precision=PRECISIONS[format])
    actual = run(build, program, operands, precision=PRECISIONS[format])

    # Each product's error is its share of the input's rounding. They add up like a random walk.
    weight = round_to(RandomWeights().read("w", (outputs, inputs)), format)
    if format in ("int8", "int4"):
        rounding = x.abs().amax(1, keepdim=True).expand_as(x) / 254 + x.abs() * 2**-8
    else:
        rounding = x.abs() * (2**-8 if format == "bfloat16" and has_bf16_products(build) else 2e-6)
    allowed = 4 * (rounding.square() @ weight.square().T).sqrt() + 2e-6
    assert ((actual - expected).abs() <= allowed).all()


@pytest.mark.parametrize("build", [build for build in BUILDS if build.startswith("amx")])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 70, 256), (17, 33, 768), (33, 32, 1024), (401, 45, 1536), (5, 600, 4096), (35, 99, 4864)],
)
def test_rotated_linear(build, rows, outputs, inputs):
    """With an outlier in each row, which a wide group could not take unrotated."""
    matrix, bias = Matrix((("w", outputs),), inputs), Vector((("b", outputs),))
    program = one_op(lambda ops, x, added: ops.linear(x, matrix, bias, added), inputs, outputs)
    x, added = randn(rows, inputs), randn(rows, outputs, seed=1)
    x[:, 77] *= 50
    weight = round_to(RandomWeights().read("w", (outputs, inputs)), ROTATED_INT8)
    expected = round_to(x, ROTATED_INT8) @ weight.T + RandomWeights().read("b", (outputs,)) + added
    actual = run(build, program, [x, added], precision=ROTATED)
    assert_close(actual, expected, rtol=0, atol=5e-3)  # a code may round the other way
    assert_close(actual, run("reference", program, [x, added]), rtol=0, atol=0.2)


@every_build
@pytest.mark.parametrize("precision", [PRECISIONS["bfloat16"], ROTATED], ids=["bfloat16", "int8"])
@pytest.mark.parametrize("gate", [Ops.silu_mul, Ops.gelu_mul])
@pytest.mark.parametrize(("rows", "width"), [(1, 48), (70, 256), (45, 80), (9, 21)])
def test_a_gated_linear_is_the_two_ops_apart(build, precision, gate, rows, width):
    """The width of 256 gives the result the buffer of the input."""
    matrix, bias = Matrix((("w", 2 * width),), 256), Vector((("b", 2 * width),))

    def record(ops, x, apart):
        both = ops.linear(ops.scale_add(x, 1), matrix, bias)
        both = ops.scale_add(both, 1) if apart else both
        return ops.scale_add(gate(ops, *both.split(width, width)), 1)

    fused, apart = (one_op(partial(record, apart=apart), 256) for apart in (False, True))
    assert [call.op for call in fuse(fused)].count("gated_linear") == 1
    x, precision = [randn(rows, 256)], precision_on(build, precision)
    expected = run(build, apart, x, precision=precision)
    assert_close(run(build, fused, x, precision=precision), expected)


@every_build
@every_format
def test_embed(build, format):
    program = one_op(lambda ops: ops.embed(Matrix((("table", 77),), 45)))
    batch = Batch([Entry(range(76, -1, -1), 0, [0, 0, 0])])
    actual, expected = (
        run(name, program, [], batch, precision=PRECISIONS[format]) for name in (build, "reference")
    )
    assert_close(actual, expected, rtol=1e-6, atol=1e-7)


@every_build
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 15), (17, 577), (70, 64)])
def test_rms_norm_and_activations(build, rows, width):
    x = randn(rows, width) * 10.0 ** torch.linspace(-4, 2.5, rows)[:, None]
    norm = one_op(lambda ops, x: ops.rms_norm(x, Vector((("w", width),)), 1e-5), width)
    assert_close(run(build, norm, [x]), run("reference", norm, [x]), rtol=2e-6, atol=1e-9)

    silu, operands = one_op(Ops.silu_mul, width, width), [x, randn(rows, width, seed=1)]
    assert_close(run(build, silu, operands), run("reference", silu, operands), rtol=1e-5, atol=1e-9)

    # The reference's 1 + tanh cancels in the negative tail.
    gelu = one_op(Ops.gelu_mul, width, width)
    assert_close(run(build, gelu, operands), run("reference", gelu, operands), rtol=1e-5, atol=2e-6)


@every_build
@pytest.mark.parametrize("dim", [5, 80, 256])
def test_rms_norm_of_each_head(build, dim):
    def record(ops, x):
        return ops.rms_norm(x.split(7, 3 * dim)[1], Vector((("w", dim),)), 1e-6)

    program, x = one_op(record, 3 * dim + 9), [randn(19, 3 * dim + 9) * torch.arange(3 * dim + 9)]
    assert_close(run(build, program, x), run("reference", program, x), rtol=2e-6, atol=1e-9)


@every_build
@pytest.mark.parametrize("adds", [False, True])
def test_scale_add(build, adds):
    program = one_op(lambda ops, x, y: ops.scale_add(x, 0.22, y if adds else None), 77, 77)
    operands = [randn(19, 77), randn(19, 77, seed=1)]
    assert_close(run(build, program, operands), run("reference", program, operands))


@every_build
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "turned"), [(16, 16), (80, 80), (256, 256), (128, 96), (96, 38)])
def test_rope(build, interleaved, dim, turned):
    def record(ops, x):
        angles = ops.rope_angles([0.9**i for i in range(turned // 2)], magnitude=1.2)
        return ops.rope(x, angles, interleaved)

    program = one_op(record, 3 * dim, head_dim=dim)
    batch = Batch([Entry([0] * 9, 0, [0]), Entry([0] * 2, 131_000, [0] * 4096)])
    x = [randn(11, 3 * dim)]
    assert_close(run(build, program, x, batch), run("reference", program, x, batch))
