"""Copies of SmolLM2's small files, changed as a test needs."""

import json

import pytest

from router.model.served_model import Model
from router.settings import RouterSettings


@pytest.fixture(scope="module")
def model_files(model_folder):
    """The model's JSON files, by their stems."""
    stems = ("config", "generation", "tokenizer", "special")
    paths = [path for path in model_folder.glob("*.json") if path.stem.startswith(stems)]
    return {path.stem: json.loads(path.read_bytes()) for path in paths}


@pytest.fixture
def load_variant(model_files, tmp_path, monkeypatch):
    """Loads a copy of the model with some keys of its JSON files replaced, and no grammars.

    Its tokenizer has only single bytes and the special tokens, which loads much faster.
    """
    monkeypatch.setattr("kvrelay.internal.grammar.compiler.LLTokenizer", lambda *_, **__: None)
    whole = model_files["tokenizer"]
    kept = {token["content"] for token in whole["added_tokens"]}
    vocab = {
        text: i for text, i in whole["model"]["vocab"].items() if len(text) == 1 or text in kept
    }
    small = whole | {"model": whole["model"] | {"vocab": vocab, "merges": []}}

    def load(chat_template=None, flags=(), **changes):
        for stem, content in (model_files | {"tokenizer": small}).items():
            (tmp_path / f"{stem}.json").write_text(json.dumps(content | changes.get(stem, {})))
        flags = dict(flags, model=str(tmp_path), chat_template=chat_template)
        return Model.load(RouterSettings(**flags))

    return load
