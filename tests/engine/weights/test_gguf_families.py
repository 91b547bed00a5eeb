"""The GGUF forms that llama.cpp's converter has special rules for, against transformers."""

import numpy as np
import pytest

from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from tests.engine.families import CASES, LLAMA3, ORIGINAL, QWEN3_5, QWEN3_5_EXPERTS, YARN, rope
from tests.engine.harness import BUILDS, make_backend, slow_but
from tests.engine.models.test_models import assert_same, decoded_logits, oracle_logits
from tests.support.models import llama_cpp_converter
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import converted, write_gguf

MISTRAL_ROPE = rope(YARN, llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=0.5)
LLAMA4 = {"head_dim": 32, "num_local_experts": 4, "intermediate_size_mlp": 96}
LLAMA4 |= {"no_rope_layer_interval": 2, "interleave_moe_layer_step": 2}
FAMILIES = {
    "gemma4_small": CASES["gemma4_text"],
    "gemma4_experts": ("gemma4_text", CASES["gemma4"][1]),
    "gpt_oss": CASES["gpt_oss"],
    "scout": ("llama4_text", LLAMA4 | rope(LLAMA3 | {ORIGINAL: 64})),
    "maverick": (
        "llama4_text",
        LLAMA4 | {"num_local_experts": 128, "intermediate_size": 16, "use_qk_norm": False},
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1]}),
    "ministral3": ("ministral3", {"head_dim": 32} | MISTRAL_ROPE),
    "glm4_moe": CASES["glm4_moe"],
    "qwen3_5_text": CASES["qwen3_5_text"],
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5 | QWEN3_5_EXPERTS),
    "qwen3_next": ("qwen3_next", QWEN3_5 | QWEN3_5_EXPERTS),
    "granite_hybrid": CASES["granite_hybrid"],
    "granite_hybrid_dense": (
        "granitemoehybrid",
        CASES["granite_hybrid_dense"][1] | {"position_embedding_type": "nope"},
    ),
}
# Multimodal checkpoints, as they are published. Only llama.cpp's converter takes them.
WRAPPED = {
    name: CASES[name] for name in ("gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")
}


def saved(folder, name):
    model_type, config = (FAMILIES | WRAPPED)[name]
    save_tiny(folder, model_type, vocab_size=301, **config)
    if model_type == "granitemoehybrid":  # llama.cpp knows only the published names of its layers
        path = folder / "config.json"
        text = path.read_text().replace("full_attention", "attention")
        path.write_text(text.replace("linear_attention", "mamba"))
    return folder


def logits(path):
    model = OpenedModel.of(EngineSettings(model=str(path)))
    return decoded_logits(make_backend(BUILDS[0], model.program, source=model.source))


@pytest.mark.parametrize(
    "name", slow_but(list(FAMILIES), ["gemma4_experts", "gpt_oss", "qwen3_5_moe_text"])
)
def test_logits_equal_those_of_transformers_on_the_original(tmp_path, name):
    path = write_gguf(tmp_path / "m.gguf", *converted(saved(tmp_path, name)))
    assert_same(logits(path), oracle_logits(tmp_path))


@pytest.fixture(scope="module")
def by_llama_cpp(tmp_path_factory):
    folders = {name: saved(tmp_path_factory.mktemp(name), name) for name in FAMILIES | WRAPPED}
    llama_cpp_converter.convert(folders.values())
    return folders


@pytest.mark.slow
@pytest.mark.skipif(not llama_cpp_converter.SOURCE, reason="LLAMA_CPP_SOURCE is not set")
@pytest.mark.parametrize("name", FAMILIES | WRAPPED)
def test_so_do_those_of_files_from_llama_cpps_own_converter(by_llama_cpp, name):
    folder = by_llama_cpp[name]
    assert_same(logits(folder / "model.gguf"), oracle_logits(folder))


def test_a_layer_for_multi_token_prediction_is_skipped(tmp_path):
    metadata, tensors = converted(saved(tmp_path, "glm4_moe"))
    tensors["blk.3.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    with pytest.raises(SetupError, match=r"has the tensor blk\.3\.nextn"):
        logits(write_gguf(tmp_path / "m.gguf", metadata, tensors))
    metadata |= {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    assert_same(logits(write_gguf(tmp_path / "m.gguf", metadata, tensors)), oracle_logits(tmp_path))


def test_gemma_4_may_have_unused_keys_only_in_the_layers_that_share_kv(tmp_path):
    metadata, tensors = converted(saved(tmp_path, "gemma4_small"))
    for name in ("k", "v", "k_norm"):
        tensors[f"blk.2.attn_{name}.weight"] = tensors[f"blk.0.attn_{name}.weight"]
    assert_same(logits(write_gguf(tmp_path / "m.gguf", metadata, tensors)), oracle_logits(tmp_path))
    tensors["rope_freqs.weight"][-1] = 2
    with pytest.raises(SetupError, match="proportional RoPE"):
        logits(write_gguf(tmp_path / "m.gguf", metadata, tensors))
