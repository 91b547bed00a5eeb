"""Each family's tokens for pictures of many sizes, against those of transformers' processor."""

import json
import random

import pytest
from PIL import Image

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from kvrelay.internal.pictures.families import PROCESSORS
from kvrelay.internal.pictures.preprocessing import read_preprocessing
from kvrelay.internal.settings import CommonSettings
from tests.towers.checkpoints import Oracle, make_config, make_processor, save_processor
from tests.towers.families import CASES

# As published, where a case has smaller ones.
PUBLISHED = {
    "qwen2_5_vl": ({}, {"size": {"shortest_edge": 3136, "longest_edge": 1003520}}),
    "qwen3_vl": ({}, {"size": {"shortest_edge": 65536, "longest_edge": 1048576}}),
    "gemma3_pan_and_scan": ({}, {"pan_and_scan_min_crop_size": 256}),
    "gemma4_large": ({}, {"max_soft_tokens": 280}),
    "llama4": ({"image_size": 336}, {"size": {"height": 336, "width": 336}, "max_patches": 16}),
    "phi4_multimodal": ({}, {"dynamic_hd": 6}),
}
EDGE_SIZES = [(1, 1), (28, 28), (42, 70), (336, 336), (337, 336), (448, 896), (1400, 9), (35, 1500)]


def open_processors(folder, name, vision=(), settings=()):
    """Returns ours and the oracle's."""
    case = CASES[name]
    case = case._replace(vision=case.vision | dict(vision), settings=case.settings | dict(settings))
    theirs = make_processor(case)
    save_processor(folder, theirs)
    make_config(case, theirs.tokenizer).save_pretrained(folder)
    return read(folder).processor, Oracle(folder, None, theirs, case)


def read(folder, **changes):
    flags = CommonSettings(model=str(folder), mm_processor_kwargs=json.dumps(changes))
    return read_preprocessing(Checkpoint(folder), flags)


def test_every_family_has_a_case():
    assert {case.model_type for case in CASES.values()} | {"idefics3", "phi4mm"} == set(PROCESSORS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"),
    [*((name, {}) for name in PUBLISHED), ("llama4", {"resize_to_max_canvas": True})],
)
def test_the_prompt_equals_transformers(tmp_path, name, more):
    vision, settings = PUBLISHED[name]
    ours, oracle = open_processors(tmp_path, name, vision, settings | more)
    tokenizer = oracle.processor.tokenizer
    draw = random.Random(0).randint
    for size in [*EDGE_SIZES, *((draw(20, 1500), draw(20, 1500)) for _ in range(6))]:
        try:
            (expected,) = oracle.inputs([Image.new("RGB", size)])["input_ids"].tolist()
        except ValueError:
            with pytest.raises(ValueError, match="side"):
                ours.layout(*size)
            continue
        layout = ours.layout(*size)
        assert layout.text in tokenizer.decode(expected), size
        feature_id = tokenizer.convert_tokens_to_ids(ours.feature_token)
        assert expected.count(feature_id) == layout.features, size


@pytest.mark.parametrize(
    ("name", "size"), [("qwen2_5_vl", (201, 1)), ("phi4_multimodal", (3000, 20))]
)
def test_a_picture_too_thin_for_its_family_is_refused(tmp_path, name, size):
    ours, _ = open_processors(tmp_path, name)
    with pytest.raises(ValueError, match="side"):
        ours.layout(*size)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("qwen3_vl", {"patch_size": 14}),
        ("qwen3_vl", {"merge_size": 3}),
        ("gemma3", {"size": {"height": 8, "width": 8}}),
        ("gemma4_large", {"pooling_kernel_size": 2}),
        ("gemma4_large", {"max_soft_tokens": 0}),
        ("llama4", {"max_patches": 0}),
        ("phi4_multimodal", {"dynamic_hd": 0}),
    ],
)
def test_settings_that_do_not_fit_the_tower_are_refused_by_name(tmp_path, name, setting):
    open_processors(tmp_path, name)
    with pytest.raises(SetupError, match=next(iter(setting))):
        read(tmp_path, **setting)


def test_either_spelling_of_the_largest_area_changes_the_tokens_and_the_digest(tmp_path):
    open_processors(tmp_path, "qwen2_5_vl")
    (tmp_path / "processor_config.json").unlink()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"max_pixels": 100 * 28**2}))
    changes = [{}, {"max_pixels": 25 * 28**2}, {"size": {"longest_edge": 16 * 28**2}}]
    found = [read(tmp_path, **each) for each in changes]
    assert [each.processor.layout(560, 560).features for each in found] == [100, 25, 16]
    assert len({each.settings_digest for each in found}) == 3
