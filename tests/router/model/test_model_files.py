"""What a router takes from a model's configs: special tokens and sampling defaults."""

import pytest

from kvrelay.internal.errors import SetupError


def test_eos_ids_come_from_every_file(load_variant):
    model = load_variant(config={"eos_token_id": 7}, generation_config={"eos_token_id": [8, 9]})
    assert model.eos_token_ids == {2, 7, 8, 9}


def test_suppressed_tokens_come_from_the_generation_config(load_variant):
    model = load_variant(generation_config={"suppress_tokens": [7, 8, 10**9]})
    assert model.suppressed_token_ids == {7, 8}
    with pytest.raises(SetupError, match="suppress_tokens, as a list"):
        load_variant(generation_config={"suppress_tokens": "<audio|>"})


def test_sampling_defaults_come_from_the_model_and_then_the_flags(load_variant):
    def defaults(saved, **flags):
        model = load_variant(flags=flags, generation_config=saved)
        return model.sampling.model_dump(exclude_defaults=True)

    saved = {"temperature": 0.7, "top_k": 20, "top_p": None, "do_sample": True}
    override = {"override_generation_config": '{"top_k": 5}'}
    assert defaults(saved, **override) == {"temperature": 0.7, "top_k": 5}
    assert defaults(saved, generation_config="vllm") == {}
    with pytest.raises(SetupError, match=r"top_p.*--override-generation-config"):
        defaults({"top_p": 2})
    with pytest.raises(SetupError, match="cannot set temprature"):
        defaults({}, override_generation_config='{"temprature": 1}')


def test_a_token_that_only_the_config_lists_is_one_token(load_variant):
    listed = {"9000": {"content": "<|harbour|>", "special": True}}
    model = load_variant(tokenizer_config={"added_tokens_decoder": listed})
    [token_id] = model.encode("<|harbour|>")
    assert token_id in model.tokenizer.special_ids
