"""GGUF's types against the `gguf` package, and its architectures against transformers."""

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from engine.backends.cpu.packed_model import PackedModel
from engine.graph.program import Matrix
from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision
from engine.weights.held import held_formats, read_rounded
from kvrelay.internal.checkpoint.gguf.architectures import ARCHITECTURES
from kvrelay.internal.errors import SetupError
from tests.engine.families import CASES, FULL, LINEAR, SLIDING, YARN, rope
from tests.engine.harness import BUILDS, both_methods, make_backend, one_op, randn, run, slow_but
from tests.engine.models.test_models import assert_same, decoded_logits, oracle_logits
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import Type, bare_llama, converted, write_gguf
from tests.support.models.gguf_rules import RULES

CPU = Precision("float32").on_cpu()
GPU = Precision("float32")
UP = Matrix((("model.layers.0.mlp.up_proj.weight", 256),), 256)
# The format that holds each type on a CPU, and on a GPU.
HELD = {
    **dict.fromkeys(("F32", "F16", "BF16"), ("float32", "float32")),
    **{name: (name.lower(), "int4") for name in ("Q4_0", "Q4_K")},
    **{name: (name.lower(), "int8") for name in ("Q8_0", "Q5_0", "Q3_K", "Q5_K", "Q6_K")},
    **{name: (name.lower(), "int8") for name in ("IQ4_NL", "IQ4_XS", "MXFP4")},
    "Q4_1": ("int4", "int4"),
    **dict.fromkeys(("Q5_1", "Q2_K", "IQ3_S"), ("int8", "int8")),
}
ROUNDED_AGAIN = ("Q2_K", "IQ3_S")
SHARED = ["llama_tied_with_biases", "llama3_rope", "linear_rope", "qwen2_yarn"]
SHARED += ["granite", "granitemoe", "phi3", "phi4_mini_long_factors", "glm", "glm4"]
GEMMA_ROPES = {FULL: LINEAR | {"rope_theta": 3e4}, SLIDING: {"rope_theta": 90.0}}
# Each case's architecture in GGUF follows from its model_type. Some settings have no key there.
FAMILIES = {name: CASES[name] for name in SHARED} | {
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", CASES["qwen3_moe"][1] | {"mlp_only_layers": []}),
    "qwen3": ("qwen3", {"head_dim": 32} | rope(YARN)),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 50}
        | {"num_hidden_layers": 6, "rope_parameters": GEMMA_ROPES},
    ),
}


def opened(path, *content, **flags):
    return OpenedModel.of(EngineSettings(model=str(write_gguf(path, *content)), **flags))


def with_one_type(tmp_path, kind):
    """Returns a model whose matrices are all of one type, and the oracle's values of UP."""
    metadata, tensors = bare_llama(256, lambda name: kind)
    _, content = tensors["blk.0.ffn_up.weight"]
    if kind in ("Q8_0", "Q5_0", "Q4_0", "IQ4_NL"):  # a scale, and then only codes
        content.reshape(256, 8, -1)[:3, :, 2:] = np.uint8([0, 128, 255])[:, None, None]
    values = torch.from_numpy(gguf.dequantize(content, Type[kind]))
    return opened(tmp_path / "m.gguf", metadata, tensors), values


@pytest.mark.parametrize("kind", HELD)
def test_weights_equal_the_packages_own_dequantised_values(tmp_path, kind):
    model, expected = with_one_type(tmp_path, kind)
    assert torch.equal(read_rounded(model.source, UP, WeightFormat.FLOAT32), expected)

    on_cpu, on_gpu = (held_formats(model.program, model.source, each) for each in (CPU, GPU))
    assert ({*on_cpu.values()}, {*on_gpu.values()}) == tuple({each} for each in HELD[kind])
    on_cpu, on_gpu = (read_rounded(model.source, UP, WeightFormat(each)) for each in HELD[kind])
    assert torch.equal(on_cpu, expected) == (kind not in ROUNDED_AGAIN)
    # Groups round a scale to float16, and cannot keep one for each 16 inputs.
    error = 0.01 if kind in (*ROUNDED_AGAIN, "Q3_K", "Q6_K") else 0.001
    assert (on_gpu - expected).norm() <= error * expected.norm()


@both_methods
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    "kind", [kind for kind, (held, _) in HELD.items() if "q" in held] + ["MXFP4"]
)
def test_kernels_take_every_code_and_scale_that_a_file_can_have(tmp_path, kind, build, crossover):
    """Plain rounding gives no negative scale, and few of the extreme codes."""
    model, weight = with_one_type(tmp_path, kind)
    x = torch.cat([randn(21, 256), weight[:6].sign()])  # the last rows give the largest sums
    program = one_op(lambda ops, x: ops.linear(x, UP), 256)
    actual = run(build, program, [x], precision=CPU, source=model.source, crossover=crossover)
    expected = x @ weight.T
    assert ((actual - expected).norm(dim=1) <= 0.025 * expected.norm(dim=1)).all()


def test_a_mixed_file_keeps_every_parts_codes_and_its_size(tmp_path):
    metadata, tensors = bare_llama(256, lambda name: "Q6_K" if "attn_v" in name else "Q4_K")
    for seed, name in enumerate("qkv"):
        tensors[f"blk.0.attn_{name}.bias"] = randn(256, seed=seed).numpy()
    tensors["blk.0.attn_output.bias"] = randn(256).numpy()
    model = opened(tmp_path / "m.gguf", metadata, tensors)
    packed = PackedModel(model.program, model.source, CPU)
    by_part = {name: held for matrix, held in packed.formats.items() for name, _ in matrix.parts}
    assert [by_part[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"] == [
        "q4_k",
        "q4_k",
        "q6_k",
    ]
    assert packed.bytes < 1.05 * (tmp_path / "m.gguf").stat().st_size

    floats = {
        name: gguf.dequantize(each[1], Type[each[0]]) if isinstance(each, tuple) else each
        for name, each in tensors.items()
    }
    fused = opened(tmp_path / "floats.gguf", metadata, floats)
    assert len(model.program.calls("linear")) == len(fused.program.calls("linear")) + 1
    actual, expected = (
        decoded_logits(make_backend("reference", each.program, CPU, each.source))
        for each in (model, fused)
    )
    assert_close(actual, expected, rtol=0, atol=1e-3 * expected.std())


def test_the_log_says_what_a_widened_type_costs(tmp_path, caplog):
    content = bare_llama(256, lambda name: "Q2_K" if "ffn" in name else "Q4_K")
    opened(tmp_path / "m.gguf", *content).log_widened(keeps_blocks=True)
    [line] = caplog.messages
    assert "Q2_K weights are widened to int8, so they take 216" in line
    assert "instead of the file's 63" in line


@pytest.mark.parametrize("name", slow_but(list(FAMILIES), ["llama3_rope", "granitemoe", "gemma3"]))
def test_logits_equal_those_of_transformers_on_the_original(tmp_path, name):
    model_type, config = FAMILIES[name]
    folder = save_tiny(tmp_path, model_type, vocab_size=301, **config)
    model = opened(tmp_path / "m.gguf", *converted(folder))
    backend = make_backend(BUILDS[0], model.program, source=model.source)
    assert_same(decoded_logits(backend), oracle_logits(folder))


def test_every_architecture_has_a_case():
    names = {"llama": "llama", "glm": "chatglm", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
    own = {names.get(kind, kind) for kind, _ in FAMILIES.values()}
    own.add("bert")  # in test_gguf_encoders.py
    assert own | {name for name, _ in RULES.values()} >= ARCHITECTURES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm", "llama_tied_with_biases"])
def test_q_k_and_v_may_be_one_tensor(tmp_path, name):
    model_type, config = FAMILIES[name]
    folder = save_tiny(tmp_path, model_type, vocab_size=301, **config)
    metadata, tensors = converted(folder)
    for layer in range(3):
        for kind in ("weight", "bias"):
            parts = [tensors.pop(f"blk.{layer}.attn_{x}.{kind}") for x in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.{kind}"] = np.concatenate(parts)
    model = opened(tmp_path / "m.gguf", metadata, tensors)
    backend = make_backend(BUILDS[0], model.program, source=model.source)
    assert_same(decoded_logits(backend), oracle_logits(folder))


@pytest.mark.parametrize(
    ("settings", "tensors", "complaint"),
    [
        ({}, {"blk.0.ffn_up_shexp.weight": (32, 32)}, "has the tensor blk.0.ffn_up_shexp.weight"),
        ({}, {"blk.0.ffn_up.weight": None}, "no tensor for model.layers.0.mlp.up_proj.weight"),
        ({}, {"blk.0.attn_q.weight": (16, 32)}, r"attn_q.weight is F32 \[16, 32\], but"),
        ({"llama.feed_forward_length": 2**30}, {}, r"weight is F32 \[32, 32\], but"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
    ],
)
def test_nothing_in_a_file_is_left_out_or_made_up(tmp_path, settings, tensors, complaint):
    metadata, own = bare_llama(**settings)
    own |= {name: shape and np.ones(shape, np.float32) for name, shape in tensors.items()}
    with pytest.raises(SetupError, match=complaint):
        opened(tmp_path / "m.gguf", metadata, {n: t for n, t in own.items() if t is not None})
