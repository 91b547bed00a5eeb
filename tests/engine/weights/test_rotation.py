"""Rotated int8, as far as it needs no matrix tiles. The kernels' tests have the rest."""

import pytest
import torch
from torch.testing import assert_close

from engine.backends.cpu.packed_model import PackedModel, precision_on
from engine.backends.ranks.cuts import Cut, CutSource
from engine.graph.program import Experts, Matrix
from engine.weights.formats.precision import Precision, round_to
from engine.weights.formats.rotation import ROTATED_INT8, Rotated, quantize_rotated, rotate
from engine.weights.held import held_formats, read_held, read_rounded
from engine.weights.sources.source import RandomWeights
from tests.engine.harness import BUILDS, ROTATED, make_backend, one_op, randn

INT8 = Precision("bfloat16", "int8")


def linear(outputs=48, inputs=512, **kind):
    matrix = Matrix((("w", outputs),), inputs, **kind)
    return matrix, one_op(lambda ops, x: ops.linear(x, matrix), inputs)


def test_the_rotation_is_orthogonal_and_its_own_inverse():
    matrix = rotate(torch.eye(256))
    assert_close(matrix @ matrix.T, torch.eye(256))
    assert_close(rotate(matrix), torch.eye(256))
    assert_close(matrix.abs(), torch.full((256, 256), 1 / 16))  # so it spreads an input evenly


def test_quantising_round_trips_even_with_an_outlier():
    weight = randn(40, 768)
    weight[:, 300] *= 100
    weight[7] = 0
    held = quantize_rotated(weight)
    assert held.codes.dtype == torch.int8 and held.scales.shape == (40, 3, 1)
    # Each code is within half a step, and the rotation keeps lengths.
    errors = (held.floats() - weight).view(40, 3, 256).norm(dim=2, keepdim=True)
    assert (errors <= 0.5 * 16 * held.scales).all()
    assert (held.floats() - weight).norm() < 0.005 * weight.norm()
    assert not held.floats()[7].any()
    assert torch.equal(quantize_rotated(held.floats()).codes, held.codes)


def test_packed_weights_unpack_to_their_codes_and_scales():
    """By the layout in packing.py. 40 outputs are padded to four panels."""
    matrix, program = linear(outputs=40)
    packed = PackedModel(program, RandomWeights(), ROTATED)
    packed.load_private()
    # [even or odd panel, strip, group, line, output, byte]
    lines = torch.from_numpy(packed[matrix].copy()).view(2, 2, 2, 65, 16, 4)
    by_output = lines.permute(1, 0, 4, 2, 3, 5).reshape(64, 2, 65, 4)
    scales = by_output[:, :, 0].contiguous().view(torch.float32)
    codes = by_output[:, :, 1:].reshape(64, 2, 256).view(torch.int8)

    expected = quantize_rotated(RandomWeights().read("w", (40, 512)))
    assert torch.equal(codes[:40], expected.codes)
    assert_close(scales[:40], expected.scales)
    assert not codes[40:].any()


@pytest.mark.parametrize(
    ("build", "precision", "kind", "format"),
    [
        ("amx", INT8, {}, ROTATED_INT8),
        ("amx_model", INT8, {"inputs": 256}, ROTATED_INT8),
        ("avx512_bf16", INT8, {}, "int8"),
        ("portable", ROTATED, {}, "int8"),
        ("reference", INT8, {}, "int8"),
        ("amx", INT8, {"inputs": 576}, "int8"),
        ("amx", INT8, {"inputs": 128}, "int8"),
        ("amx", INT8, {"sensitive": True}, "int8"),
        ("amx", INT8, {"exact": True}, "bfloat16"),
        ("amx", Precision("bfloat16", "int4"), {}, "int4"),
        ("amx", Precision("bfloat16"), {}, "bfloat16"),
    ],
)
def test_only_amx_rotates_and_only_int8_in_whole_groups(build, precision, kind, format):
    matrix, program = linear(**kind)
    formats = held_formats(program, RandomWeights(), precision_on(build, precision))
    assert formats == {matrix: format}


def test_each_side_of_the_experts_is_rotated_if_its_own_width_allows():
    gate_up = Experts(tuple(Matrix(((f"gate_up{e}", 512),), 96) for e in range(2)))
    down = Experts(tuple(Matrix(((f"down{e}", 96),), 256) for e in range(2)))
    program = one_op(lambda ops, x, routes: ops.experts(x, routes, gate_up, down), 96, 2)
    formats = held_formats(program, RandomWeights(), ROTATED)
    assert list(formats.values()) == ["int8", "int8", ROTATED_INT8, ROTATED_INT8]


def test_rotated_weights_have_their_own_name_in_the_cache():
    def name(inputs, precision):
        return PackedModel(linear(inputs=inputs)[1], RandomWeights(), precision).copy_name("d", 0)

    assert name(512, ROTATED) != name(512, INT8)
    assert name(576, ROTATED) == name(576, INT8)  # nothing is rotated, so builds share the file


@pytest.mark.parametrize("build", [build for build in BUILDS if not build.startswith("amx")])
def test_kernels_without_tiles_refuse_rotated_weights(build):
    with pytest.raises(ValueError, match="take no rotated weights"):
        make_backend(build, linear()[1], ROTATED)


@pytest.mark.parametrize("inputs", [range(256, 512), range(96, 352)], ids=str)
def test_a_ranks_cut_is_rotated_in_its_own_groups(inputs):
    cut = Cut("w", (48, 512), range(16, 48), inputs)
    source = CutSource(RandomWeights(), {cut.name: cut})
    matrix = Matrix(((cut.name, 32),), 256)
    assert isinstance(read_held(source, matrix, ROTATED_INT8), Rotated)
    whole = RandomWeights().read("w", (48, 512))
    expected = round_to(whole[16:, inputs.start : inputs.stop], ROTATED_INT8)
    assert_close(read_rounded(source, matrix, ROTATED_INT8), expected)
