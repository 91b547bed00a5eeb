import json

import pytest

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.overrides import apply_overrides
from kvrelay.internal.errors import SetupError
from kvrelay.internal.settings import parse_overrides

LENGTH, TRAINED = "max_position_embeddings", "original_max_position_embeddings"
OLD = {LENGTH: 1000, "rope_theta": 500.0, "rope_scaling": None}
NEW = {LENGTH: 1000, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 800}
either_key = pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])


@either_key
def test_a_scaling_takes_the_files_spelling_and_keeps_its_base(key):
    assert apply_overrides(OLD, {key: YARN}) == OLD | {"rope_scaling": YARN}
    new = apply_overrides(NEW, {key: YARN})
    assert new == {LENGTH: 1000, "rope_parameters": YARN | {"rope_theta": 500.0}}


@either_key
@pytest.mark.parametrize("config", [OLD, NEW])
def test_null_takes_a_scaling_away(config, key):
    assert apply_overrides(apply_overrides(config, {key: YARN}), {key: None}) == config


def test_the_base_is_set_in_either_place():
    assert apply_overrides(NEW, {"rope_theta": 9.0})["rope_parameters"]["rope_theta"] == 9
    changed = apply_overrides(OLD, {"rope_parameters": YARN | {"rope_theta": 9.0}})
    assert changed == OLD | {"rope_theta": 9.0, "rope_scaling": YARN}


@pytest.mark.parametrize("config", [OLD, NEW, {"text_config": OLD}, {"text_config": NEW}])
@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        ({"rope_scaling": YARN}, 3200),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 2000),
        ({LENGTH: 5000}, 5000),
        # YaRN stretches the length that the file had, not the new one.
        ({LENGTH: 4000, "rope_scaling": {"rope_type": "yarn", "factor": 4}}, 4000),
    ],
)
def test_the_context_limit_follows(config, overrides, limit):
    assert text_model(apply_overrides(config, overrides)).context_limit == limit


@either_key
def test_a_longer_limit_leaves_the_files_own_yarn_as_it_was(key):
    changed = apply_overrides({LENGTH: 1000, key: {"type": "yarn", "factor": 4}}, {LENGTH: 5000})
    assert (changed[key][TRAINED], text_model(changed).context_limit) == (1000, 5000)


def test_text_config_is_reached_from_either_level():
    config = {"text_config": NEW | {"hidden_size": 8}, "vision_config": {}, LENGTH: 1000}
    changes = {LENGTH: 2000, "rope_scaling": YARN}
    changed = apply_overrides(config, changes)
    assert changed == apply_overrides(config, {"text_config": changes})
    assert changed[LENGTH] == changed["text_config"][LENGTH] == 2000
    assert changed["text_config"]["hidden_size"] == 8


def test_where_layers_differ_those_of_full_attention_are_scaled():
    plain = {"rope_type": "default"}
    kinds = {"full_attention": plain | {"rope_theta": 9}, "sliding_attention": {"rope_theta": 3}}
    expected = {"rope_parameters": kinds | {"full_attention": YARN | {"rope_theta": 9}}}
    for overrides in ({"rope_scaling": YARN}, {"rope_parameters": {"full_attention": YARN}}):
        assert apply_overrides({"rope_parameters": kinds}, overrides) == expected
    with pytest.raises(SetupError, match="by kind of layer"):
        apply_overrides(OLD, {"rope_parameters": kinds})


def test_the_fingerprint_is_of_the_result(tmp_path):
    def digest(config, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Checkpoint(tmp_path, overrides and json.dumps(overrides)).config_digest()

    assert digest(OLD, {"rope_scaling": YARN}) != digest(OLD) != digest(OLD, {LENGTH: 2000})
    assert digest(OLD, {"rope_parameters": YARN}) == digest(OLD | {"rope_scaling": YARN})


@pytest.mark.parametrize("text", ["", "{'a': 1}", "[]", "null", '{"a": NaN}', "[" * 100_000])
def test_only_a_json_object_is_taken(text):
    with pytest.raises(ValueError, match="expected a JSON object"):
        parse_overrides(text)


@pytest.mark.parametrize("key", ["rope_scaling", "text_config", "quantization_config"])
def test_a_value_of_the_wrong_kind_is_named(key):
    with pytest.raises(SetupError, match=f"{key} must be a JSON object"):
        apply_overrides({"text_config": OLD}, {key: "yarn"})


def test_a_misspelt_key_draws_a_warning(caplog):
    apply_overrides({}, {LENGTH: 9, "max_seq_len": 9, "rope_scaling": YARN, "unset": None})
    assert not caplog.text
    apply_overrides(OLD, {"max_positions": 9})
    assert "sets max_positions, which config.json lacks" in caplog.text
