import logging
import shutil

import pytest
import torch

from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.packed_model import PackedModel
from engine.loading import kernel_sets
from engine.loading.kv_budget import plan_budget
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import round_to
from kvrelay.internal.errors import SetupError
from tests.engine.harness import BUILDS, randn
from tests.engine.weights import quantized
from tests.support.kv import spec_of_size
from tests.support.models.checkpoints import save_tiny_llama

GIB = 2**30


@pytest.fixture
def load(tmp_path):
    fixed = {"cache_dir": str(tmp_path / "cache"), "pin_threads": False}
    return lambda folder, **more: load_model(EngineSettings(model=str(folder), **fixed, **more))


def test_the_fingerprint_follows_the_content_alone(tmp_path, load):
    def fingerprint(name, quantization=None, **options):
        folder = save_tiny_llama(tmp_path / name, vocab_size=64, **options)
        return load(folder, quantization=quantization).fingerprint

    plain = fingerprint("a")
    assert fingerprint("b", shard_size="60KB", quantization="int4") == plain
    assert fingerprint("a", seed=1).weights != plain.weights  # overwritten in place
    rope = {"rope_type": "default", "rope_theta": 99.0}
    assert fingerprint("c", rope_parameters=rope).config != plain.config


def edit_config(**changes):
    return lambda folder: quantized.edit_config(folder, **changes)


def cut_weights(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (edit_config(model_type="mamba"), "'mamba' is not supported"),
        (edit_config(hidden_act="gelu"), 'hidden_act to "gelu"'),
        (edit_config(quantization_config={}), "no quant_method"),
        (edit_config(rope_parameters={"rope_type": "dynamic"}), "'dynamic' is not supported"),
        (edit_config(rope_parameters={"rope_type": "linear"}), "needs factor"),
        (edit_config(hidden_size=None), "needs hidden_size"),
        (edit_config(num_hidden_layers=4), "lacks the tensor model.layers.3"),
        (edit_config(intermediate_size=100), r"implies floats of \[100, 64\]"),
        (cut_weights, "Download it again"),
        (lambda folder: (folder / "model.safetensors").unlink(), "is missing"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read"),
    ],
)
def test_a_bad_checkpoint_is_explained(tiny_model, tmp_path, load, damage, complaint):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    damage(folder)
    with pytest.raises(SetupError, match=complaint):
        load(folder)


def test_start_up_names_the_kernels_and_the_sizes(tiny_model, load, caplog):
    caplog.set_level(logging.INFO)
    load(tiny_model, kv_cache_memory_bytes=384 * 1000)
    assert f"Kernels {BUILDS[0]} " in caplog.text
    assert "KV cache 372.0 KiB (992 tokens), max model length 992" in caplog.text


def test_kernels_that_disagree_are_stepped_down_from(tiny_model, load, monkeypatch, caplog):
    def miscompiled(program, weights: PackedModel, build, pool):
        if build == BUILDS[0] and program.calls("linear"):
            weights[program.matrices[0]][:] = 0
        return NativeBackend(program, weights, build, pool)

    monkeypatch.setattr(kernel_sets, "NativeBackend", miscompiled)
    assert load(tiny_model).backend.name == [*BUILDS, "reference"][1]
    assert f"The {BUILDS[0]} kernels disagree" in caplog.text
    with pytest.raises(SetupError, match="Cannot use --kernels"):
        load(tiny_model, kernels=BUILDS[0])
    with pytest.raises(SetupError, match="cannot run here"):
        load(tiny_model, kernels="sse9")


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_gpus_kernels_without_a_gpu_give_way_to_the_cpus(tiny_model, load, caplog, kernels):
    assert load(tiny_model, kernels=kernels).backend.name == BUILDS[0]
    assert f"--kernels {kernels} is for a GPU" in caplog.text


def budget(free, **settings):
    """For 4 GiB of weights, 128 KiB a token, and a context of 32,768."""
    return plan_budget(
        EngineSettings(model="", **settings), 32_768, spec_of_size(2**17), 4 * GIB, free
    )


def test_local_nodes_share_half_of_what_the_weights_leave():
    assert budget(20 * GIB)[:2] == (65_536, 32_768)
    assert budget(20 * GIB, local_nodes=4)[:2] == (16_384, 16_384)
    assert budget(20 * GIB, kv_cache_memory_bytes=GIB, max_model_len=100)[:2] == (8192, 100)


def test_a_context_that_memory_has_shrunk_says_why_and_what_raises_it(tiny_model, load, caplog):
    whole = load(tiny_model).budget.max_model_len
    load(tiny_model, kv_cache_memory_bytes=40_000, max_model_len=32)
    assert "context is" not in caplog.text
    shrunk = load(tiny_model, kv_cache_memory_bytes=40_000).budget.max_model_len
    assert f"context is {shrunk:,} tokens, and not the model's {whole:,}, because" in caplog.text
    assert budget(6 * GIB).why_shrunk.endswith(
        "Raise --kv-cache-memory-bytes: the whole context needs 4096MiB."
    )
    assert not budget(20 * GIB, kv_cache_memory_bytes=4096 << 20).why_shrunk


@pytest.mark.parametrize(
    ("free", "settings", "complaint"),
    [
        (3 * GIB, {}, "weights take 4.0 GiB, but 3.0 GiB"),
        (6 * GIB, {"kv_cache_memory_bytes": 3 * GIB}, "leave 2.0 GiB"),
        (6 * GIB, {"kv_cache_memory_bytes": GIB, "local_nodes": 3}, "comes to 3.0 GiB"),
        (6 * GIB, {"max_model_len": 9000}, "holds 8,192 tokens"),
        (6 * GIB, {"kv_cache_memory_bytes": 1}, "holds 0 tokens"),
        (99 * GIB, {"max_model_len": 40_000}, "limit is 32,768"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(free, settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        budget(free, **settings)


@pytest.mark.parametrize(("format", "error"), [("int8", 0.006), ("int4", 0.082)])
def test_quantisation_error(format, error):
    weight = randn(64, 512) * 0.02
    assert (round_to(weight, WeightFormat(format)) - weight).norm() < error * weight.norm()


def test_zeros_and_constant_groups_survive_quantisation():
    weight = torch.tensor([[0.0] * 32 + [0.5] * 32 + [-0.7, 1.0] + [0.0] * 30])
    kept = (weight == 0) | (weight == 0.5)
    torch.testing.assert_close(
        round_to(weight, WeightFormat.INT4)[kept], weight[kept], rtol=0, atol=1e-3
    )
