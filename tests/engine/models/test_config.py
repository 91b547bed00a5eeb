"""Reading config.json: defaults and older spellings against transformers, limits, and refusals."""

import copy
import json

import pytest
from transformers import AutoConfig

from engine.loading.opened_model import OpenedModel
from engine.models import ARCHITECTURES, read_config
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.overrides import apply_overrides
from kvrelay.internal.errors import SetupError
from tests.engine.families import LINEAR, LLAMA3, ORIGINAL, YARN, longrope, rope

SIZES = {
    "vocab_size": 200_000,
    "hidden_size": 512,
    "intermediate_size": 96,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe")
MULTIMODAL += ("idefics3", "qwen3_vl", "qwen3_vl_moe")
# The default of the first has no attention at all, and transformers does not know the second.
NO_DEFAULTS = (*MULTIMODAL, "granitemoehybrid", "phi4mm")
FACTORS = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


def read(model_type, **config):
    return read_config(SIZES | {"model_type": model_type} | config)


def as_transformers_saves(raw):
    """In the newer spelling, with every default written out."""
    return AutoConfig.for_model(**copy.deepcopy(raw)).to_dict()


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        *((model_type, {}) for model_type in ARCHITECTURES if model_type not in NO_DEFAULTS),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 15, "mamba_n_heads": 16}),
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {ORIGINAL: 64}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "float16"}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "sliding_window": 64}),
        ("qwen2", {"use_sliding_window": True, "num_key_value_heads": None}),
        ("qwen3_moe", {"num_experts": 9, "use_sliding_window": True}),
        ("phi3", {"rope_scaling": FACTORS | {"type": "su"}, "max_position_embeddings": 9000}),
        ("phi3", {"partial_rotary_factor": 0.75}),
        ("glm4", {"partial_rotary_factor": 0.25}),
        ("gemma3_text", {"rope_scaling": LINEAR, "rope_theta": 7e5, "rope_local_base_freq": 50}),
        ("gemma3_text", {"sliding_window_pattern": 4}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
        ("gemma4_text", {"global_head_dim": 128, "num_global_key_value_heads": 2}),
        ("gpt_oss", {"rope_theta": 150_000, "rope_scaling": YARN, "experts_per_token": 4}),
        ("ministral3", {"rope_theta": 1e8, "rope_scaling": YARN}),
        ("llama4_text", {"no_rope_layers": [], "attention_chunk_size": None}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 64}),
    ],
)
def test_defaults_and_older_spellings_mean_what_they_do_in_transformers(model_type, config):
    raw = SIZES | {"model_type": model_type} | config
    assert read_config(raw) == read_config(as_transformers_saves(raw))


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
def test_so_do_the_defaults_within_a_text_config(model_type):
    raw = {"model_type": model_type, "text_config": SIZES, "tie_word_embeddings": False}
    assert read_config(raw) == read_config(as_transformers_saves(raw))


def test_a_multimodal_gemma_may_leave_out_even_its_sizes():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "rope_scaling": LINEAR}
    raw = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16"}
    assert read_config(raw) == read_config(as_transformers_saves(raw))
    assert text_model(raw)[1:] == (262_208, 131_072)
    assert read_config(raw | {"max_position_embeddings": 900}).max_positions == 900


def test_an_override_in_the_older_spelling_keeps_the_base_of_the_newer():
    mixed = read("qwen3", rope_scaling=YARN, **rope(theta=1e6, rope_type="default"))
    assert mixed == read("qwen3", **rope(YARN, theta=1e6))


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({}, 200),
        ({"rope_scaling": LINEAR}, 600),
        (rope(YARN), 512),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 800),
        (rope(YARN) | {"max_position_embeddings": 512}, 512),
        (rope(LLAMA3), 200),
        (longrope(8, 100, factor=2.0), 200),
        (rope(YARN) | {"max_seq_len": 300}, 300),
    ],
)
def test_the_context_limit(config, limit):
    raw = SIZES | {"model_type": "llama", "max_position_embeddings": 200} | config
    assert text_model(raw).context_limit == read_config(raw).max_positions == limit


@pytest.mark.parametrize(
    ("model_type", "config", "complaint"),
    [
        ("gemma2", {}, "'gemma2' is not supported.*qwen3_moe"),
        (["llama"], {}, "is not supported"),
        ("chatglm", {}, "ends in -hf"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "not generate text"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ("llama", {"sliding_window": 64}, "sliding_window to 64.*--hf-overrides"),
        ("llama", {"layer_types": ["sliding_attention"] * 30}, "sets layer_types"),
        ("llama", {"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ("llama", {"num_local_experts": 8}, "sets num_local_experts"),
        ("llama", {"residual_multiplier": 0.2}, "sets residual_multiplier"),
        ("mistral", {"attention_bias": True}, "sets attention_bias"),
        ("qwen2", {"attention_bias": False}, "sets attention_bias"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 9}}, "sets dual_chunk"),
        ("qwen3", {"layer_types": ["linear_attention"] * 30}, "sets layer_types"),
        ("qwen3", {"layer_types": ["full_attention"]}, "a list of 30 names"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "sets shared_expert"),
        ("mixtral", {"num_experts_per_tok": 9}, "up to its 8 experts"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "sets attn_logit_softcapping"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "sets use_bidirectional"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "sets hidden_activation"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "sets use_bidirectional"),
        ("gemma4_text", {"num_kv_shared_layers": 27}, "leaves each kind of layer some KV"),
        ("gemma4_text", {"per_layer_config": {"05": {"hidden_size": 8}}}, "sets per_layer_config"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "of at least 200000"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "sets swiglu_limit"),
        ("glm4_moe", {"n_group": 3}, "needs n_group"),
        ("glm4_moe", {"n_group": 32}, "needs topk_group"),
        ("smollm3", {"no_rope_layers": [1]}, "a list of 30 zeros and ones"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral4 is not supported"),
        ("gemma3_text", rope(LINEAR), "the keys full_attention and"),
        ("llama", rope(rope_type="dynamic", factor=2.0), "'dynamic' is not supported"),
        ("llama", rope(factor=2.0), "needs rope_type"),
        ("llama", rope(rope_type="linear"), "needs factor"),
        ("llama", rope(LINEAR, factor="2"), "needs factor"),
        ("llama", rope(LINEAR, factor=float("inf")), "needs factor"),
        ("llama", {"rope_scaling": "yarn"}, "needs rope_scaling, as a JSON object"),
        ("qwen2", rope(mrope_section=[2, 3, 3]), "sets mrope_section.*whole rope_scaling, without"),
        ("phi3", longrope(8, 64, long_mscale=1.2), "sets long_mscale"),
        ("phi3", longrope(7, 64), "a list of 8 positive numbers"),
        ("phi3", {"partial_rotary_factor": 0.2}, "cannot turn 3 of"),
        ("llama", {"num_key_value_heads": 5}, "must divide"),
        ("llama", {"vocab_size": None}, "needs vocab_size"),
        ("llama", {"max_position_embeddings": "8k"}, "needs max_position_embeddings"),
        ("llama", {"tie_word_embeddings": "false"}, "true or false"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, config, complaint):
    with pytest.raises(SetupError, match=complaint):
        read(model_type, **config)


def test_attn_factor_scales_what_yarn_would_use():
    """The values of DeepSeek-R1-0528-Qwen3-8B."""

    def rope_of(scaling):
        return read("qwen3", rope_scaling=scaling).decoder.layers[0].attention.rope

    published = rope_of(YARN | {"attn_factor": 0.8782488562869419})
    assert published.magnitude == pytest.approx(1)
    assert published.frequencies == rope_of(YARN).frequencies


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"clip_qkv": 8}, {"clip_qkv": None}),
        (rope(YARN, partial_rotary_factor=0.5), {"partial_rotary_factor": None}),
        (rope(YARN, long_mscale=1.2), {"rope_scaling": YARN}),
    ],
)
def test_the_remedy_for_a_refused_setting_works(config, remedy):
    raw = SIZES | {"model_type": "llama"} | rope(YARN)
    with pytest.raises(SetupError, match="set it to null" if None in remedy.values() else "whole"):
        read_config(raw | config)
    assert read_config(apply_overrides(raw | config, remedy)) == read_config(raw)


def test_settings_that_do_nothing_are_accepted():
    idle = {"sliding_window": None, "rope_interleaved": False, "partial_rotary_factor": 1.0}
    idle |= {"layer_types": ["full_attention"] * 30, "attention_dropout": 0.1, "pretraining_tp": 2}
    assert read("llama", **idle) == read("llama")


@pytest.mark.parametrize(("scaling", "limit"), [(LINEAR, 600), (YARN, 512)])
def test_an_override_stretches_the_context_once(scaling, limit):
    raw = SIZES | {"model_type": "qwen2", "max_position_embeddings": 200}
    assert read_config(apply_overrides(raw, {"rope_scaling": scaling})).max_positions == limit


def test_gemmas_two_ropes_may_have_neutral_keys_beside_them():
    kinds = {"full_attention": {"rope_theta": 9.0}, "sliding_attention": {"rope_theta": 3.0}}
    stray = kinds | {"rope_type": "default", "rope_theta": None}
    assert read("gemma3_text", rope_parameters=stray) == read("gemma3_text", rope_parameters=kinds)


def test_longrope_says_when_short_sequences_get_the_long_factors(caplog):
    config = {"rope_scaling": FACTORS | {"type": "longrope"}, "max_position_embeddings": 9000}
    read("phi3", **config, max_seq_len=4096)
    assert not caplog.text
    read("phi3", **config)
    assert '{"max_seq_len": 4096}' in caplog.text


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("llama", "float16"), ("gemma3_text", "bfloat16"), ("glm4", "bfloat16")],
)
def test_float16_is_kept_only_where_activations_fit_it(tmp_path, model_type, dtype):
    config = SIZES | {"model_type": model_type, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = OpenedModel.of(EngineSettings(model=str(tmp_path), load_format="dummy"))
    assert model.precision.dtype == dtype
