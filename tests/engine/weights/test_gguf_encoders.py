"""GGUF files of models that embed or score, against transformers on their originals."""

import json

import gguf
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from torch.testing import assert_close

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import encoder_spec
from kvrelay.internal.errors import SetupError
from tests.engine.harness import slow_but
from tests.engine.models.test_encoders import CASES, encode, make_inputs
from tests.kvrelay.test_gguf import tokenizer_of
from tests.support.models.encoders import VOCABULARY, oracle_outputs, save_encoder
from tests.support.models.gguf_files import converted, write_gguf

POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3}
RANK = 4
WORDPIECE = {
    "model": "bert",
    "tokens": [
        word if token_id < 4 else word[2:] if word.startswith("##") else f"▁{word}"
        for word, token_id in VOCABULARY.items()
    ],
    "token_type": [3] * 4 + [1] * (len(VOCABULARY) - 4),
    "bos_token_id": 0,
    "seperator_token_id": 2,
    "unknown_token_id": 3,
}


def with_vocabulary(metadata, values):
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def converted_bert(folder):
    """Follows llama.cpp's converter, which drops the pooler and RoBERTa's first two positions."""
    config = json.loads((folder / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "pooler" not in name:
            own = name.removeprefix("bert.").removeprefix("roberta.")
            tensors[names.get_name(own, (".weight", ".bias"))] = tensor
    if config["model_type"] != "bert":
        tensors["position_embd.weight"] = tensors["position_embd.weight"][2:]
    settings = {
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "context_length": len(tensors["position_embd.weight"]),
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": config["layer_norm_eps"],
        "attention.causal": False,
    }
    metadata = {f"bert.{key}": value for key, value in settings.items()}
    metadata["general.architecture"] = "bert"
    types = {"token_type_count": config["type_vocab_size"]}
    return with_vocabulary(metadata, WORDPIECE | types), tensors


def converted_qwen(folder, task):
    (folder / "tokenizer.json").unlink()
    metadata, tensors = converted(folder)
    if task == "yes_no":
        head = tensors.pop("output.weight", tensors["token_embd.weight"])
        tensors["cls.output.weight"] = head[[VOCABULARY["yes"], VOCABULARY["no"]]]
    return with_vocabulary(metadata, WORDPIECE), tensors


def saved(folder, case):
    model_type, task, pooling, config = CASES[case]
    save_encoder(folder, model_type, task, pooling, **config)
    is_qwen = model_type == "qwen3"
    metadata, tensors = converted_qwen(folder, task) if is_qwen else converted_bert(folder)
    if task != "score":
        key = f"{metadata['general.architecture']}.pooling_type"
        metadata[key] = RANK if task == "yes_no" else POOLING_TYPES[pooling]
    return write_gguf(folder / "m.gguf", metadata, tensors)


@pytest.mark.parametrize(
    "case",
    slow_but(
        ["bert", "bert_cls", "roberta", "xlm_roberta_score", "qwen3", "qwen3_untied_yes_no"],
        ["bert_cls", "qwen3_untied_yes_no"],
    ),
)
def test_outputs_equal_those_of_transformers_on_the_original(tmp_path, case):
    path = saved(tmp_path, case)
    model_type, task, pooling, _ = CASES[case]
    inputs = make_inputs([7, 1, 140], typed=model_type == "bert")
    # A file does not say that RoBERTa gives the padding token no position.
    inputs = [each._replace(tokens=[t + (t == 1) for t in each.tokens]) for each in inputs]
    expected = oracle_outputs(tmp_path, inputs, task, pooling)
    assert_close(encode(path, inputs), expected, rtol=1e-4, atol=1e-4)


def test_a_reranker_that_lost_its_pooler_is_refused(tmp_path):
    with pytest.raises(SetupError, match="only one of its classifier's two layers"):
        encoder_spec(Checkpoint(saved(tmp_path, "bert_score")))


def test_wordpiece_gives_the_originals_tokens_and_types(tmp_path):
    ours = tokenizer_of(Checkpoint(saved(tmp_path, "bert")))
    original = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    actual, expected = (each.encode("Yes, Café [no]", "你 x2") for each in (ours, original))
    assert (actual.ids, actual.type_ids) == (expected.ids, expected.type_ids)


def test_unigram_takes_the_likeliest_pieces_and_frames_a_pair_as_roberta_does(tmp_path):
    pieces = {"<s>": 0, "<pad>": 0, "</s>": 0, "<unk>": 0, "▁": -1, "▁a": -2, "b": -2, "▁ab": -5}
    values = {"model": "t5", "tokens": list(pieces), "scores": list(map(float, pieces.values()))}
    values |= {"token_type": [3, 3, 3, 2, 1, 1, 1, 1], "remove_extra_whitespaces": True}
    metadata, tensors = converted_bert(save_encoder(tmp_path, "xlm-roberta"))
    del metadata["tokenizer.ggml.unknown_token_id"]
    path = write_gguf(tmp_path / "m.gguf", with_vocabulary(metadata, values), tensors)
    encoded = tokenizer_of(Checkpoint(path)).encode(" ab  a ", "c")
    assert encoded.ids == [0, 5, 6, 5, 2, 2, 4, 3, 2]
    assert not any(encoded.type_ids)
