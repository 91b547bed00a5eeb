"""The kernels of encoders against the reference, on every build that this machine can run."""

import pytest
import torch
from torch.testing import assert_close

from engine.backends.cpu.fusion import fuse
from engine.graph.backend import Capacity
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.program import Matrix, Table, Vector
from engine.graph.recorder import Ops
from tests.engine.harness import (
    BUILDS,
    GivenWeights,
    blank_kv,
    every_build,
    make_backend,
    one_op,
    randn,
    run,
)

LENGTHS = [1, 200, 2, 31, 97, 33]
ROWS = sum(LENGTHS)
ATTENTIONS = {
    "both ways": (2, 32, {}),
    "causal": (3, 48, {"causal": True}),
    "local": (1, 64, {"window": 9}),
    "causal window": (2, 16, {"causal": True, "window": 100}),
    "biased": (1, 16, {"bias": Table("bias", (41, 2))}),
}


def packed():
    return Batch([Entry([0] * n, 0, [0] * 7, SamplingParams()) for n in LENGTHS])


def attention_program(kind):
    group, dim, options = ATTENTIONS[kind]
    widths = (2 * dim * group, 2 * dim, 2 * dim)

    def record(ops, x):
        return ops.self_attention(*x.split(*widths), dim**-0.5, **options)

    return one_op(record, sum(widths), kv_heads=2, head_dim=dim)


@every_build
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_self_attention(build, kind):
    program = attention_program(kind)
    x = [1.5 * randn(ROWS, program.inputs[0].width)]
    expected = run("reference", program, x, packed())
    for dtype, allowed in [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)]:
        ours = run(build, program, x, packed(), blank_kv(program, 1, dtype))
        assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < allowed


@every_build
@pytest.mark.parametrize("kind", ["biased", "causal"])
def test_self_attention_in_pieces_of_rows_and_heads(build, kind):
    program = attention_program(kind)
    x = randn(ROWS, program.inputs[0].width)
    for name in (build, "reference"):
        workspace = make_backend(name, program).workspace(Capacity(ROWS, 1, 6, 6))
        workspace.view(program.inputs[0]).copy_(x)
        workspace.load(packed(), blank_kv(program, 1))
        for head in range(2):
            for rows in (range(70), range(70, 203), range(203, ROWS)):
                workspace.run(range(1), rows, range(head, head + 1))
        assert_close(workspace.view(program.output), run("reference", program, [x], packed()))


@every_build
@pytest.mark.parametrize("width", [3, 77, 384])
def test_layer_norm_of_rows_far_from_zero(build, width):
    weight, bias = (Vector(((name, width),)) for name in "wb")
    x = [randn(19, width) + 30]
    for shift in (bias, None):
        program = one_op(lambda ops, x, b=shift: ops.layer_norm(x, weight, b, 1e-12), width)
        assert_close(run(build, program, x), run("reference", program, x), rtol=1e-4, atol=1e-4)


@every_build
@pytest.mark.parametrize("op", [Ops.gelu, Ops.tanh])
def test_an_activation_over_its_whole_range(build, op):
    huge = torch.tensor([1e3, 1e9, 1e20])
    x = [torch.cat([torch.linspace(-12, 12, 2001), huge, -huge])[None]]
    program = one_op(op, 2007)
    assert_close(run(build, program, x), run("reference", program, x), rtol=1e-6, atol=2e-6)


@every_build
@pytest.mark.parametrize(("outputs", "fused"), [(75, True), (40, False)])
def test_gelu_of_a_linear(build, outputs, fused):
    def record(ops, x):
        weight = Matrix((("w", outputs),), 40)
        return ops.gelu(ops.linear(ops.scale_add(x, 2), weight, Vector((("b", outputs),))))

    program = one_op(record, 40)
    assert ("gelu_linear" in [each.op for each in fuse(program)]) == fused
    x = [randn(200, 40)]
    assert_close(run(build, program, x), run("reference", program, x))


@every_build
def test_add_rows_stays_within_its_table_and_mean_rows_within_a_sequence(build):
    def record(ops, x, indices):
        return ops.mean_rows(ops.add_rows(x, Table("table", (9, 37)), indices))

    program = one_op(record, 37, 1)
    indices = torch.arange(ROWS)[:, None] % 15 - 3.0
    indices[:2, 0] = torch.tensor([1e30, -1e30])
    x = [randn(ROWS, 37), indices]
    assert_close(run(build, program, x, packed()), run("reference", program, x, packed()))


@pytest.mark.parametrize("build", ["reference", *BUILDS])
def test_rows_past_the_count_of_keys_are_not_attended_to(build):
    def record(ops, x, counts):
        return ops.self_attention(*x.split(32, 32, 32), 0.25, key_counts=counts)

    program = one_op(record, 96, 1, kv_heads=2)
    x = randn(ROWS, 96)
    counts = [5, 130, 0, 31, 1, 32]
    given = torch.tensor(counts).repeat_interleave(torch.tensor(LENGTHS))[:, None]
    ours = run(build, program, [x, given], packed())
    for rows, result, count in zip(x.split(LENGTHS), ours.split(LENGTHS), counts, strict=True):
        queries, keys, values = rows.view(-1, 3, 2, 16).permute(1, 2, 0, 3)
        seen = max(count, 1)
        expected = (0.25 * queries @ keys[:, :seen].mT).softmax(-1) @ values[:, :seen]
        assert_close(result, expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("build", ["reference", *BUILDS])
def test_clamp(build):
    program = one_op(lambda ops, x: ops.clamp(x, Table("low", ()), Table("high", ())), 77)
    bounds = GivenWeights(low=torch.tensor(-0.5), high=torch.tensor(torch.inf))
    x = randn(19, 77)
    assert torch.equal(run(build, program, [x], source=bounds), x.clamp(min=-0.5))
