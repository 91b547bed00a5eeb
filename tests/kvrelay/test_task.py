"""What a checkpoint's files say of its task."""

import json

import pytest

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import EncoderSpec, encoder_spec
from kvrelay.internal.errors import SetupError

BERT = {"model_type": "bert", "max_position_embeddings": 512}
QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
CLASSIFIER = {"architectures": ["XForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
USAGE = "config_sentence_transformers.json"
WORDS = {"tokenizer.json": {"model": {"vocab": {"no": 3, "yes": 7}}}}


def modules(**settings):
    """The files of those sentence-transformers modules, behind a Transformer."""
    folders = {name: f"{index}_{name}" for index, name in enumerate(settings, 1)}
    paths = {"Transformer": ""} | folders
    listed = [{"path": path, "type": f"sentence_transformers.x.{n}"} for n, path in paths.items()]
    files = {f"{folders[name]}/config.json": each for name, each in settings.items() if each}
    return files | {"modules.json": listed}


@pytest.fixture
def read(tmp_path):
    def read(config, files=None, task="auto"):
        for name, content in {"config.json": config, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
        return encoder_spec(Checkpoint(tmp_path), task)

    return read


def test_a_published_model_is_read_with_its_modules():
    checkpoint = Checkpoint.find("sentence-transformers/all-MiniLM-L6-v2", weights=False)
    assert encoder_spec(checkpoint) == EncoderSpec(
        task="embed", causal=False, pooling="mean", max_tokens=256, normalize=True
    )


@pytest.mark.parametrize(
    ("config", "files", "task", "expected"),
    [
        (BERT, {}, "auto", {"task": "embed", "pooling": "mean", "normalize": True}),
        (
            BERT,
            modules(Pooling={"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}),
            "auto",
            {"pooling": "cls", "normalize": False},
        ),
        (
            QWEN,
            modules(Pooling={"pooling_mode": "lasttoken"}, Normalize=None)
            | {USAGE: {"prompts": {"query": "Q: ", "doc": None}}},
            "auto",
            {"task": "embed", "pooling": "last", "prompts": {"query": "Q: ", "doc": ""}},
        ),
        (BERT | CLASSIFIER, {}, "auto", {"task": "score", "pooling": "cls", "yes_no_ids": None}),
        (
            QWEN,
            modules(LogitScore={"true_token_id": 9, "false_token_id": 2}),
            "auto",
            {"task": "score", "pooling": "last", "yes_no_ids": (9, 2)},
        ),
        (QWEN, WORDS, "score", {"yes_no_ids": (7, 3)}),
        (QWEN | {"classifier_from_token": ["no", "yes"]}, WORDS, "auto", {"yes_no_ids": (7, 3)}),
        (
            {"model_type": "xlm-roberta", "max_position_embeddings": 514, "pad_token_id": 1},
            {"tokenizer_config.json": {"model_max_length": int(1e30)}},
            "auto",
            {"max_tokens": 512},
        ),
        (
            {"model_type": "roberta", "max_position_embeddings": 514, "pad_token_id": 0},
            {},
            "auto",
            {"max_tokens": 513},
        ),
        (BERT, {"tokenizer_config.json": {"model_max_length": 128}}, "auto", {"max_tokens": 128}),
    ],
)
def test_the_files_give_the_task(read, config, files, task, expected):
    spec = read(config, files, task)
    assert {name: getattr(spec, name) for name in expected} == expected


def test_a_language_model_generates_unless_it_has_modules(read):
    assert read(QWEN) is None
    assert read(QWEN, modules(Pooling={"pooling_mode": "lasttoken"}), "generate") is None


@pytest.mark.parametrize(
    ("config", "files", "task", "cause"),
    [
        (BERT, modules(Pooling={"pooling_mode": "mean"}, Dense=None), "auto", "a Dense module"),
        (BERT, modules(Pooling={"pooling_mode": ["cls", "mean"]}), "auto", "cls and mean"),
        (BERT, modules(Pooling=None), "auto", "no 1_Pooling/config.json"),
        (BERT, {"modules.json": {"a": 1}}, "auto", "not a list of modules"),
        (BERT | CLASSIFIER | {"id2label": {"0": "a", "1": "b"}}, {}, "auto", "2 labels"),
        (BERT, {USAGE: {"prompts": ["Q: "]}}, "auto", "an object of strings"),
        (BERT, {USAGE: {"default_prompt_name": "passage"}}, "auto", "not one of the prompts"),
        (BERT, {}, "generate", "cannot generate"),
        (BERT, {}, "score", "no classifier"),
        (QWEN, {"tokenizer.json": {"model": {"vocab": {}}}}, "score", 'a token for "yes"'),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(read, config, files, task, cause):
    with pytest.raises(SetupError, match=cause):
        read(config, files, task)
