"""Every kernel against the reference, on every build that this machine can run."""

import pytest
import torch
from torch.testing import assert_close

from engine.graph.batch import Batch, Entry
from engine.graph.program import Vector
from engine.graph.recorder import Ops
from tests.engine.harness import (
    every_build,
    one_op,
    randn,
    run,
)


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
