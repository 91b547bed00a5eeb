"""Quantised checkpoints, against what their own libraries dequantise them to."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine.graph.program import Matrix
from engine.loading import self_check
from engine.loading.loader import load_model
from engine.models import record_model
from engine.settings import EngineSettings
from engine.weights import held
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision, as_floats
from engine.weights.held import held_formats, read_held, read_rounded
from engine.weights.sources.source import Safetensors
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from tests.engine import families
from tests.engine.harness import BUILDS, FLOAT32, make_backend, slow_but
from tests.engine.models.test_models import STEPS, TOKENS, decoded_logits
from tests.engine.weights.quantized import CASES, by_compressed_tensors, edit_config, edit_tensors
from tests.support.models.checkpoints import save_tiny_llama

GATE = "model.layers.0.mlp.gate_proj"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        (folder / "tokenizer.json").write_text("{}")
        return folder, CASES[name][0](folder)

    return make


@pytest.fixture
def copy(made, tmp_path):
    return lambda name: shutil.copytree(made(name)[0], tmp_path / name)


@pytest.fixture
def load(tmp_path):
    fixed = {"cache_dir": str(tmp_path / "cache"), "dtype": "float32", "pin_threads": False}
    return lambda folder, **more: load_model(EngineSettings(model=str(folder), **fixed, **more))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces start inside packed words, blocks and fused parts."""
    monkeypatch.setattr(held, "_PIECE_WEIGHTS", 128 * 27)


def opened(folder):
    checkpoint = Checkpoint(folder)
    return record_model(checkpoint.config)[1], Safetensors(checkpoint)


def formats_by_name(folder, precision=FLOAT32):
    formats = held_formats(*opened(folder), precision)
    return {name.removesuffix(".weight"): f for m, f in formats.items() for name, _ in m.parts}


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", [name for name in CASES if name != "fp8-experts"])
def test_weights_equal_the_librarys(made, name):
    (folder, oracle), (_, format, kept) = made(name), CASES[name]
    program, source = opened(folder)
    assert formats_by_name(folder)[GATE] == format
    for matrix, format in held_formats(program, source, FLOAT32).items():
        expected = torch.cat([oracle.get_parameter(part) for part, _ in matrix.parts])
        # The fixtures' values, and our scales and offsets, are rounded to float16.
        decoded = read_rounded(source, matrix, WeightFormat.FLOAT32)
        torch.testing.assert_close(decoded, expected, rtol=2**-10, atol=1e-7)
        actual = as_floats(read_held(source, matrix, format), matrix.inputs)
        assert error(actual, expected) < (0.001 if kept else 0.006)


def test_kept_codes_and_scales_are_the_checkpoints_own(made):
    folder, _ = made("w8a8")
    tensors, matrix = (
        load_file(folder / "model.safetensors"),
        Matrix(((f"{GATE}.weight", 256),), 128),
    )
    codes, scales, _ = read_held(opened(folder)[1], matrix, WeightFormat.INT8)
    assert torch.equal(codes.flatten(1).int() - 128, tensors[f"{GATE}.weight"].int())
    assert torch.equal(scales[:, 3], tensors[f"{GATE}.weight_scale"].half())


# One of each layout. The test above has the values of every case.
QUICK = ["awq", "gptq-4-desc-act", "w8a8", "mixed", "fp8-experts"]


@pytest.mark.parametrize("name", slow_but(CASES, QUICK))
def test_logits_follow_transformers_on_the_librarys_weights(made, name):
    folder, oracle = made(name)
    expected = oracle(torch.tensor([TOKENS])).logits[0, -sum(STEPS) :]
    program, source = opened(folder)
    reference = decoded_logits(make_backend("reference", program, source=source))
    native = decoded_logits(make_backend(BUILDS[0], program, source=source))
    assert error(reference, expected) < (0.003 if CASES[name][2] else 0.03)
    assert error(native, expected) < 0.04  # the kernels also round their inputs to int8


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize("name", ["qwen3_5_text", "granite_hybrid_dense"])
def test_recurrent_layers_may_be_quantised(tmp_path, name, preset):
    (tmp_path / "tokenizer.json").write_text("{}")
    model_type, config = families.CASES[name]
    config = config | {"num_hidden_layers": len(config["layer_types"])}
    group = (["Linear"], preset, {"group_size": 32} if preset == "W4A16" else {})
    ignore = ["lm_head", "re:.*shared_mlp.*"]  # whose width is no multiple of a group
    oracle = by_compressed_tensors(tmp_path, group, family=(model_type, config), ignore=ignore)
    assert sum("int" in format for format in formats_by_name(tmp_path).values()) >= 8
    expected = oracle(torch.tensor([TOKENS])).logits[0, -sum(STEPS) :]
    program, source = opened(tmp_path)
    reference = decoded_logits(make_backend("reference", program, source=source))
    native = decoded_logits(make_backend(BUILDS[0], program, source=source))
    assert error(reference, expected) < (0.003 if preset == "W4A16" else 0.045)
    assert error(native, reference) < 0.08  # Gated DeltaNet magnifies the rounding of inputs


def test_fused_parts_share_the_widest_format(made):
    formats = formats_by_name(made("mixed")[0])
    assert formats["model.layers.0.self_attn.q_proj"] == "int8"
    assert formats["model.layers.1.self_attn.q_proj"] == "float32"
    assert formats["lm_head"] == "int4"


def test_experts_share_the_widest_format_and_the_router_stays_exact(copy):
    folder, module = copy("fp8-experts"), "model.layers.1.mlp.experts.2.down_proj"
    edit_tensors(folder, lambda tensors: tensors.update({f"{module}.weight": torch.ones(128, 64)}))
    formats = formats_by_name(folder)
    assert formats["model.layers.1.mlp.experts.0.down_proj"] == "float32"
    assert formats["model.layers.1.mlp.experts.0.up_proj"] == "int8"
    assert (
        formats_by_name(folder, Precision("float32", "int4"))["model.layers.1.mlp.gate"]
        == "float32"
    )


@pytest.mark.parametrize(
    ("name", "asked", "gate", "ignored"),
    [("awq", "int8", "int4", "int8"), ("awq", "int4", "int4", "int4")]
    + [(name, "int4", "int4", "int4") for name in ("gptq-v2-8", "gptq-4-desc-act")],
)
def test_quantisation_at_load_narrows_and_never_widens(made, name, asked, gate, ignored):
    folder, oracle = made(name)
    formats = formats_by_name(folder, Precision("float32", asked))
    assert (formats[GATE], formats["model.layers.0.mlp.down_proj"]) == (gate, ignored)
    assert formats["lm_head"] == "int8"
    weight = read_rounded(opened(folder)[1], Matrix(((f"{GATE}.weight", 32),), 128), formats[GATE])
    assert error(weight, oracle.get_submodule(GATE).weight) < (0.001 if name == "awq" else 0.09)


def test_the_cache_tells_schemes_over_the_same_tensors_apart(copy, load):
    folder = copy("gptq-v2-4")
    right = load(folder)
    wrong = load(folder, hf_overrides='{"quantization_config": {"checkpoint_format": "gptq"}}')
    assert wrong.fingerprint.weights == right.fingerprint.weights
    assert wrong.fingerprint.config != right.fingerprint.config
    assert error(decoded_logits(wrong.backend), decoded_logits(right.backend)) > 0.05


def test_vllms_names_check_the_checkpoints_kind(made, load, tmp_path, caplog):
    plain = save_tiny_llama(tmp_path / "plain", vocab_size=64)
    caplog.set_level("INFO")
    load(made("awq")[0], quantization="awq_marlin")
    assert "Loading float32 and int4 weights" in caplog.text
    with pytest.raises(SetupError, match=r"is gptq, but the checkpoint is awq. Leave the flag out"):
        load(made("awq")[0], quantization="gptq")
    with pytest.raises(SetupError, match="is awq, but the checkpoint is not quantised"):
        load(plain, quantization="awq")
    load(plain, quantization="fp8")
    assert "Loading rotated_int8 weights" in caplog.text


def test_the_start_up_check_covers_the_checkpoints_formats(made, load, monkeypatch):
    checked = set()

    def check_kernels(kernels, precision, *rest):
        checked.add(precision)
        return []

    monkeypatch.setattr(self_check, "check_kernels", check_kernels)
    load(made("awq")[0])
    assert checked == {FLOAT32, Precision("float32", "int4")}


def test_an_old_gptq_repository_has_its_options_and_weights_in_other_files(made, copy):
    folder = copy("gptq-4")
    config = json.loads((folder / "config.json").read_text())
    options = config.pop("quantization_config")
    del options["quant_method"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text(json.dumps(options))
    edit_tensors(folder, lambda tensors: tensors.pop(f"{GATE}.g_idx"))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    matrix = Matrix(((f"{GATE}.weight", 32),), 128)
    old, new = (
        read_rounded(opened(f)[1], matrix, WeightFormat.INT4) for f in (folder, made("gptq-4")[0])
    )
    assert torch.equal(old, new)


def test_compressed_tensors_options_may_have_their_first_name(made, copy):
    folder = copy("w8a8")
    config = json.loads((folder / "config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert formats_by_name(folder) == formats_by_name(made("w8a8")[0])


def test_the_last_blocks_may_be_short(copy):
    """As when 128 does not divide a width. transformers' own packer skips such weights."""
    folder = copy("fp8-transformers")
    whole = read_rounded(
        opened(folder)[1], Matrix(((f"{GATE}.weight", 256),), 128), WeightFormat.FLOAT32
    )
    name = f"{GATE}.weight"
    edit_tensors(folder, lambda t: t.update({name: t[name][:200, :100].contiguous()}))
    cut = Matrix(((name, 200),), 100)
    assert torch.equal(
        read_rounded(opened(folder)[1], cut, WeightFormat.FLOAT32), whole[:200, :100]
    )


def change(key, edit):
    return lambda tensors: tensors.update({f"{GATE}.{key}": edit(tensors[f"{GATE}.{key}"]).clone()})


def drop(key):
    return lambda tensors: tensors.pop(f"{GATE}.{key}")


@pytest.mark.parametrize(
    ("name", "edit", "complaint"),
    [
        ("awq", drop("qzeros"), "lacks the tensor .*gate_proj.qzeros"),
        ("awq", change("qweight", lambda t: t[:64]), r"implies torch.int32 of \[128, 4\]"),
        ("awq", change("scales", lambda t: t[0, 0]), "scales is torch.float16"),
        ("gptq-4", change("g_idx", lambda t: t + 1), "group numbers below 2"),
        ("gptq-4-desc-act", drop("g_idx"), "lacks the tensor .*gate_proj.g_idx"),
        ("w4a16-actorder", drop("weight_g_idx"), "lacks the tensor .*weight_g_idx"),
        ("w4a16-asymmetric", drop("weight_zero_point"), "lacks the tensor .*weight_zero_point"),
        ("fp8-channel", drop("weight_scale"), "lacks the tensor .*weight_scale"),
        ("fp8-block", change("weight_scale", lambda t: t[:3]), "a scale for every 1 or 32 or 256"),
    ],
)
def test_damaged_tensors_are_named(copy, name, edit, complaint):
    folder = copy(name)
    edit_tensors(folder, edit)
    with pytest.raises(SetupError, match=complaint):
        formats_by_name(folder)


@pytest.mark.parametrize("name", ["awq", "w8a8", "fp8-tensor"])
def test_quantised_tensors_without_a_scheme_are_not_taken_for_floats(copy, name):
    folder = copy(name)
    edit_config(folder, quantization_config=None)
    with pytest.raises(
        SetupError, match=r"is quantised, but config.json has no quantization_config"
    ):
        formats_by_name(folder)
