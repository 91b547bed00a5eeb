"""Checkpoints that stack a layer's experts. The families' tests cover the published floats."""

import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.graph.program import Matrix
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision
from engine.weights.held import held_formats, read_rounded
from kvrelay.internal.errors import SetupError
from tests.engine.families import CASES
from tests.engine.harness import BUILDS, randn, slow_but
from tests.engine.models.test_models import decoded_logits, oracle_logits
from tests.engine.weights.quantized import edit_config, edit_tensors
from tests.engine.weights.test_quantized import opened
from tests.engine.weights.test_weights import source_of
from tests.support.models.checkpoints import add_tokenizer, save_tiny

FLOAT32 = Precision("float32").on_cpu()


def read(source, name, outputs, inputs):
    """Returns the values that a weight is held with by default, and its format."""
    matrix = Matrix(((f"mlp.experts.{name}_proj.weight", outputs),), inputs)
    format = FLOAT32.format_of(matrix, source.open(matrix.parts[0][0], (outputs, inputs)).format)
    return read_rounded(source, matrix, format), format


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "size"), [(16, 8), (16, 16), (16, 12)])  # a stack may be square
def test_either_layout_is_told_by_its_shapes(tmp_path, transposed, hidden, size):
    gate, up = randn(2, 3, size, hidden)
    down = randn(3, hidden, size, seed=1)
    stacks = {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    if transposed:
        stacks = {name: stack.mT.contiguous() for name, stack in stacks.items()}
    source = source_of(tmp_path, stacks)
    for name, expected in (("gate", gate), ("up", up), ("down", down)):
        assert torch.equal(read(source, f"2.{name}", *expected[2].shape)[0], expected[2])
    with pytest.raises(SetupError, match="a stack of at least 4"):
        read(source, "3.up", size, hidden)


def test_mxfp4_keeps_the_values_that_transformers_reads(tmp_path):
    torch.manual_seed(0)
    tensors, floats = {"mlp.experts.gate_up_proj_bias": randn(2, 128)}, {}
    for name, outputs, inputs in (("gate_up", 128, 96), ("down", 96, 64)):
        blocks = torch.randint(256, (2, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(110, 135, blocks.shape[:3], dtype=torch.uint8)
        tensors[f"mlp.experts.{name}_proj_blocks"] = blocks
        tensors[f"mlp.experts.{name}_proj_scales"] = scales
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T
    source = source_of(tmp_path, tensors)
    expected = {
        "gate": floats["gate_up"][::2],
        "up": floats["gate_up"][1::2],
        "down": floats["down"],
    }
    for name, values in expected.items():
        ours, format = read(source, f"1.{name}", *values.shape)
        assert format.bits == 4
        assert torch.equal(ours, values)


IN_FP8 = ["gemma4", "granite_hybrid", "qwen3_5_moe", "qwen3_next", "mistral3", "glm4_moe"]


@pytest.mark.parametrize("name", slow_but(IN_FP8, IN_FP8[:2]))
def test_a_family_in_fp8_has_the_values_of_its_floats(tmp_path, name):
    """Stacks have a scale for each output, and modules one in all, as Ministral 3's have."""
    model_type, config = CASES[name]
    floats = save_tiny(tmp_path / "floats", model_type, vocab_size=301, **config)
    packed = shutil.copytree(floats, tmp_path / "packed")
    rounded = {}

    def quantize(tensors):
        for key, tensor in list(tensors.items()):
            if "layers" in key and tensor.ndim > 1 and "conv" not in key and "bias" not in key:
                largest = tensor.abs().amax(-1, True) if tensor.ndim == 3 else tensor.abs().max()
                tensors[key] = (tensor / largest * 448).to(torch.float8_e4m3fn)
                tensors[f"{key}_scale_inv"] = scale = largest / 448
                rounded[key] = tensors[key].float() * scale

    edit_tensors(packed, quantize)
    edit_config(packed, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    edit_tensors(floats, lambda tensors: tensors.update(rounded))
    program, source = opened(packed)
    _, expected = opened(floats)
    for matrix in program.matrices:
        ours, theirs = (read_rounded(s, matrix, WeightFormat.FLOAT32) for s in (source, expected))
        assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_gpt_oss_as_it_is_published_runs_with_its_experts_at_4_bits(tmp_path):
    folder = save_tiny(tmp_path / "m", "gpt_oss", vocab_size=301, **CASES["gpt_oss"][1])
    packed = {}

    def round_experts(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors[name].shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 122, blocks.shape[:3], dtype=torch.uint8)
            packed.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors[name] = floats.contiguous()

    def pack_experts(tensors):
        for name in packed:
            tensors.pop(name.rpartition("_")[0], None)
        tensors.update(packed)

    edit_tensors(folder, round_experts)
    expected = oracle_logits(folder)
    edit_tensors(folder, pack_experts)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    add_tokenizer(folder)
    flags = {"dtype": "float32", "pin_threads": False, "cache_dir": str(tmp_path / "cache")}
    engine = load_model(EngineSettings(model=str(folder), **flags))
    formats = held_formats(*opened(folder), FLOAT32)
    assert {format for matrix, format in formats.items() if "experts" in matrix.parts[0][0]} == {
        "mxfp4"
    }
    assert engine.backend.name == BUILDS[0]
    # The experts' inputs are rounded to bytes, and now and then that changes a token's experts.
    errors = (decoded_logits(engine.backend) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.05
