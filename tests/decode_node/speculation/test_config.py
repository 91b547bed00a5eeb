"""How --speculative-config is read."""

import json

import pytest

from decode_node.speculation.config import (
    DraftModelConfig,
    parse_speculative_config,
    read_speculative_config,
)


@pytest.mark.parametrize("method", [None, "draft_model"])
def test_a_model_is_a_draft_model(method):
    keys = {"method": method, "model": "a/b", "num_speculative_tokens": 4, "quantization": "int4"}
    config = read_speculative_config(parse_speculative_config(json.dumps(keys)))
    assert config == DraftModelConfig(model="a/b", num_speculative_tokens=4, quantization="int4")


@pytest.mark.parametrize(
    ("keys", "lengths"),
    [
        ({"method": "ngram", "model": None}, (2, 5)),
        ({"model": "[ngram]", "prompt_lookup_max": 1}, (1, 1)),
        ({"method": "ngram", "prompt_lookup_min": 8}, (8, 8)),
    ],
)
def test_one_lookup_length_makes_room_for_the_other(keys, lengths):
    config = read_speculative_config(parse_speculative_config(json.dumps(keys)))
    assert (config.prompt_lookup_min, config.prompt_lookup_max) == lengths


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("ngram", "JSON object"),
        ("[]", "JSON object"),
        ("{}", "expected a method"),
        ('{"method": "eagle3", "model": "a/b"}', "method eagle3 is not built"),
        ('{"method": "draft_model"}', "expected a model"),
        ('{"method": "ngram", "model": "a/b"}', "model is unknown to ngram"),
        ('{"model": 7}', "model to be a name"),
        ('{"model": "a/b", "prompt_lookup_max": 4}', "prompt_lookup_max is unknown"),
        ('{"model": "a/b", "quantization": "int3"}', "quantization to be one of"),
        ('{"model": "a/b", "max_model_len": 8}', "at least 64"),
        ('{"model": "a/b", "draft_tensor_parallel_size": 2}', "draft_tensor_parallel_size"),
        ('{"method": "ngram", "tokens": 1}', "tokens is unknown"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', "num_speculative_tokens"),
        ('{"method": "ngram", "prompt_lookup_max": true}', "prompt_lookup_max"),
        ('{"method": "ngram", "prompt_lookup_max": 2, "prompt_lookup_min": 3}', "<="),
    ],
)
def test_a_bad_config_is_refused_by_name(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_speculative_config(text)
