"""Every family that embeds or scores equals transformers, with its inputs packed in one batch."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from engine.encode_pass import EncodePasses, EncoderInput
from engine.loading.encoder import load_encoder, open_encoder
from engine.loading.opened_model import OpenedModel
from engine.models.config import ENCODE
from engine.models.encoders import read_encoder_config
from engine.settings import EngineSettings
from engine.weights.formats.precision import DTYPES
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import encoder_spec
from kvrelay.internal.errors import SetupError
from tests.engine import families
from tests.engine.harness import BUILDS, make_backend, slow_but
from tests.support.models.checkpoints import TINY
from tests.support.models.encoders import VOCABULARY, oracle_outputs, save_encoder

QWEN = {"num_key_value_heads": 1, "head_dim": 48}
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
LOCAL = {"local_attention": 20, "global_attn_every_n_layers": 2}
# By name: the model_type, the task, the pooling, and what the config has beyond TINY_ENCODER.
CASES = {
    "bert": ("bert", "embed", "mean", {}),
    "bert_cls": ("bert", "embed", "cls", {"intermediate_size": 64}),
    "bert_last": ("bert", "embed", "last", {}),
    "bert_score": ("bert", "score", "cls", {}),
    "roberta": ("roberta", "embed", "mean", {"type_vocab_size": 1}),
    "xlm_roberta_score": ("xlm-roberta", "score", "cls", {"type_vocab_size": 1}),
    "mpnet": ("mpnet", "embed", "mean", {}),
    "mpnet_score": ("mpnet", "score", "cls", {}),
    "modernbert": ("modernbert", "embed", "cls", LOCAL),
    "modernbert_mean": ("modernbert", "embed", "mean", BIASED),
    "modernbert_score": ("modernbert", "score", "mean", LOCAL | {"classifier_pooling": "mean"}),
    "modernbert_cls_score": ("modernbert", "score", "cls", BIASED),
    "qwen3": ("qwen3", "embed", "last", QWEN),
    "qwen3_yes_no": ("qwen3", "yes_no", "last", QWEN | {"tie_word_embeddings": True}),
    "qwen3_untied_yes_no": ("qwen3", "yes_no", "last", QWEN),
    "qwen3_classifier": ("qwen3", "score", "last", QWEN),
    "mistral_mean": ("mistral", "embed", "mean", QWEN | {"sliding_window": 30}),
}
QUICK = ["bert_score", "roberta", "mpnet", "modernbert", "qwen3", "qwen3_yes_no"]


def make_inputs(lengths, typed=False):
    """Each begins and ends as a text does. Padding tokens lie within, where RoBERTa skips them."""
    rng = random.Random(0)
    tokens = [1] * 5 + list(VOCABULARY.values())
    return [
        EncoderInput(
            [0, *rng.choices(tokens, k=max(n - 2, 0)), 2][:n],
            [int(i > n // 3) for i in range(n)] if typed else (),
        )
        for n in lengths
    ]


def spec_and_settings(folder, **flags):
    return encoder_spec(Checkpoint(folder)), EngineSettings(model=str(folder), **flags)


def passes_of(folder, build=BUILDS[0], dtype="float32", quantization=None):
    spec, settings = spec_and_settings(folder, dtype=dtype, quantization=quantization)
    model = open_encoder(settings, spec)
    backend = make_backend(build, model.program, model.precision.on_cpu(), model.source)
    return EncodePasses(model.config.networks[ENCODE], backend, spec.pooling, DTYPES[dtype], 2)


def encode(folder, inputs, **options):
    return torch.from_numpy(passes_of(folder, **options).run_whole(inputs))


@pytest.mark.parametrize("case", slow_but(list(CASES), QUICK))
def test_a_family_equals_transformers(case, tmp_path):
    model_type, task, pooling, config = CASES[case]
    save_encoder(tmp_path, model_type, task, pooling, **config)
    inputs = make_inputs([7, 1, 300, 33, 2, 140], typed=model_type == "bert")
    expected = oracle_outputs(tmp_path, inputs, task, pooling)
    for build in ("reference", BUILDS[0]):
        assert_close(encode(tmp_path, inputs, build=build), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"), initializer_range=0.08)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"dtype": "bfloat16"}, 0.9999),
        ({"dtype": "float16"}, 0.99999),
        ({"dtype": "bfloat16", "quantization": "int8"}, 0.999),
    ],
    ids=["bfloat16", "float16", "int8"],
)
def test_narrower_types_stay_close(bert, options, least):
    inputs = make_inputs([7, 300, 33])
    cosines = torch.cosine_similarity(encode(bert, inputs, **options), encode(bert, inputs))
    assert least < cosines.min()


def test_batches_that_take_turns_do_not_disturb_each_other(bert):
    """The first is one input that is longer than a batch."""
    passes = passes_of(bert)
    batches = [make_inputs([1000]), make_inputs([500, 200]), make_inputs([3] * 256)]
    running = [passes.run(inputs) for inputs in batches]
    outputs = {}
    while len(outputs) < len(batches):
        for index, pieces in enumerate(running):
            if (result := next(pieces, None)) is not None:
                outputs[index] = torch.from_numpy(result)
    for index, inputs in enumerate(batches):
        assert_close(outputs[index][:5], oracle_outputs(bert, inputs[:5]), rtol=1e-4, atol=1e-4)


def test_the_names_of_the_first_bert_checkpoints_are_read(bert, tmp_path):
    save_encoder(tmp_path, initializer_range=0.08)
    path = tmp_path / "model.safetensors"
    tensors = {}
    for name, tensor in load_file(path).items():
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{old}"] = tensor.clone()
    save_file(tensors, path)
    inputs = make_inputs([9])
    assert torch.equal(encode(tmp_path, inputs), encode(bert, inputs))


def test_modernbert_is_read_in_its_published_spelling(tmp_path):
    save_encoder(tmp_path, "modernbert", **LOCAL)
    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= LOCAL | {"global_rope_theta": 300.0, "local_rope_theta": 50.0}
    path.write_text(json.dumps(config | {"position_embedding_type": "absolute"}))
    inputs = make_inputs([90])
    assert_close(encode(tmp_path, inputs), oracle_outputs(tmp_path, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"hf_overrides": '{"position_embedding_type": "alibi"}'}, "position_embedding_type"),
        ({"hf_overrides": '{"hidden_act": "relu"}'}, "hidden_act"),
        ({"hf_overrides": '{"is_decoder": true}'}, "is_decoder"),
        ({"hf_overrides": '{"num_attention_heads": 3}'}, "must divide hidden_size"),
        ({"max_model_len": 1025}, "limit is 1,024"),
        ({"tensor_parallel_size": 2}, "neither on ranks"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(bert, flags, complaint):
    spec, settings = spec_and_settings(bert, **flags)
    with pytest.raises(SetupError, match=complaint):
        load_encoder(settings, spec)


@pytest.mark.parametrize(
    ("model_type", "complaint"),
    [
        ("qwen3_5_text", "recurrent layers"),
        ("gemma4_text", "several shapes"),
        ("gpt_oss", "sinks"),
        ("llama4_text", "chunks"),
    ],
)
def test_a_decoder_that_needs_its_cache_cannot_be_pooled(bert, model_type, complaint):
    spec, _ = spec_and_settings(bert)
    config = TINY | families.CASES[model_type][1] | {"model_type": model_type, "vocab_size": 301}
    with pytest.raises(SetupError, match=complaint):
        read_encoder_config(config, replace(spec, causal=True)).record(ENCODE)


def test_a_decode_node_refuses_an_encoder(bert):
    with pytest.raises(SetupError, match="needs no decode node"):
        OpenedModel.of(EngineSettings(model=str(bert)))
