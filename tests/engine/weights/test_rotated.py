"""Rounding to the rotated formats. test_linear.py has the kernels that read them."""

import pytest
import torch
from torch.testing import assert_close

from engine.backends.cpu.packing import packed_bytes
from engine.backends.ranks.cuts import Cut, CutSource
from engine.graph.program import Matrix
from engine.weights import held
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision
from engine.weights.formats.rotated import OCTET_NORM, quantize_rotated, rotate
from engine.weights.held import held_formats, read_rounded
from engine.weights.sources.source import RandomWeights
from tests.engine.harness import GivenWeights, awkward_rows, one_op, randn

INT8, INT4 = WeightFormat.ROTATED_INT8, WeightFormat.ROTATED_INT4


def rounded(weight, format):
    matrix = Matrix((("w", len(weight)),), weight.shape[1])
    return read_rounded(GivenWeights(w=weight), matrix, format)


def test_the_rotation_is_its_own_inverse_and_spreads_an_input_over_its_group():
    matrix = rotate(torch.eye(256 + 128))
    assert_close(matrix @ matrix, torch.eye(256 + 128))
    short = torch.full((64, 64), 1 / 8)
    assert_close(matrix.abs(), torch.block_diag(torch.full((256, 256), 1 / 16), short, short))


@pytest.mark.parametrize(("format", "error"), [(INT8, 0.0075), (INT4, 0.067)], ids=str)
@pytest.mark.parametrize("inputs", [45, 576, 1024])
def test_the_error_is_the_same_with_outliers_or_a_common_mean(format, error, inputs):
    plain = randn(64, inputs) * 0.02
    for weight in (plain, plain + 0.1, plain * torch.where(randn(64, inputs, seed=1) > 2.5, 50, 1)):
        assert (rounded(weight, format) - weight).norm() < 1.2 * error * weight.norm()
    if inputs == 1024:
        assert (rounded(plain, format) - plain).norm() < error * plain.norm()


@pytest.mark.parametrize("format", [INT8, INT4], ids=str)
def test_a_column_of_small_weights_gets_fine_steps(format):
    """It is the one that meets the largest input."""
    weight = randn(300, 256)
    weight[:, 9] /= 20
    errors = (rounded(weight, format) - weight).norm(dim=0) / weight.norm(dim=0)
    assert errors[9] < 1.3 * errors.median()


@pytest.mark.parametrize("alive", [slice(0, 300), slice(300, 600)], ids=["first", "middle"])
def test_columns_that_are_empty_in_most_rows_do_not_spoil_the_others(alive):
    weight = randn(900, 512)
    weight[:, :8] = 0
    weight[alive, :8] = randn(300, 8, seed=1)
    assert (rounded(weight, INT8) - weight).norm() < 0.01 * weight.norm()


@pytest.mark.parametrize("size", [0, 1e-25, 1e-38])
@pytest.mark.parametrize("dead", [slice(-7, -6), slice(-256, None)], ids=["one", "all the last"])
def test_dead_rows_do_not_spoil_the_others(dead, size):
    """Granite's experts have rows of 1e-25."""
    weight = randn(600, 256)
    weight[dead] *= size
    assert (rounded(weight, INT8) - weight).norm() < 0.008 * weight.norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_integers_fit_a_byte_and_octets_keep_the_limit_that_kernels_rely_on(bits):
    ones = torch.ones(320)
    signs = quantize_rotated(randn(1, 320), bits, ones).input_scales
    integers = quantize_rotated(rotate(awkward_rows(320)) * signs, bits, ones).integers()
    assert integers.abs().max() <= 127
    assert integers.view(-1, 4, 2, 2).square().sum((1, 3)).max() <= OCTET_NORM**2


def test_pieces_come_to_the_same_as_the_whole(monkeypatch):
    weight = randn(33, 100)
    whole = rounded(weight, INT4)
    monkeypatch.setattr(held, "_PIECE_WEIGHTS", 100 * 7)
    assert_close(rounded(weight, INT4), whole)


@pytest.mark.parametrize(("format", "bits"), [(INT8, 8.13), (INT4, 4.63)], ids=str)
def test_bits_a_weight(format, bits):
    size = packed_bytes(Matrix((("w", 8192),), 2048), format)
    assert round(8 * size / (8192 * 2048), 2) == bits


@pytest.mark.parametrize(
    ("quantization", "kind", "on_cpu", "elsewhere"),
    [
        ("int8", {}, INT8, "int8"),
        ("int4", {}, INT4, "int4"),
        ("int4", {"sensitive": True}, INT8, "int8"),
        ("int4", {"exact": True}, "bfloat16", "bfloat16"),
        (None, {}, "bfloat16", "bfloat16"),
    ],
)
def test_only_cpus_rotate(quantization, kind, on_cpu, elsewhere):
    matrix = Matrix((("w", 48),), 100, **kind)
    program = one_op(lambda ops, x: ops.linear(x, matrix), 100)
    precision = Precision("bfloat16", quantization)
    assert held_formats(program, RandomWeights(), precision.on_cpu()) == {matrix: on_cpu}
    assert held_formats(program, RandomWeights(), precision) == {matrix: elsewhere}


def test_a_ranks_cut_is_rotated_in_its_own_groups():
    cut = Cut("w", (48, 512), range(16, 48), range(100, 356))
    source = CutSource(RandomWeights(), {cut.name: cut})
    expected = rounded(RandomWeights().read("w", (48, 512))[16:, 100:356], INT8)
    assert_close(read_rounded(source, Matrix(((cut.name, 32),), 256), INT8), expected)
