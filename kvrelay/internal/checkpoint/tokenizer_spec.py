"""A model's whole tokenizer, whose added tokens are spread over two files."""

from typing import Any

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.limits import text_model

_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


def tokenizer_spec(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns tokenizer.json, with the tokens that only tokenizer_config.json lists.

    As in transformers, a token that is new to the vocabulary gets the next free id. One that the
    model has no embedding for is left out.
    """
    spec = checkpoint.read_json("tokenizer.json")
    config = checkpoint.read_json("tokenizer_config.json", required=False)
    added = spec["added_tokens"] = spec.get("added_tokens") or []
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram's, of pieces with their scores
        vocab = {piece: token_id for token_id, (piece, _) in enumerate(vocab)}
    known = {token["content"] for token in added}
    next_id = max(len(vocab), max((token["id"] for token in added), default=-1) + 1)
    vocab_size = text_model(checkpoint.config).vocab_size
    for token in _listed_tokens(config):
        content = token["content"]
        token_id = vocab.get(content, next_id)
        if content in known or (vocab_size and token_id >= vocab_size):
            continue
        flags = {name: bool(token.get(name)) for name in _FLAGS}
        added.append({"id": token_id, "content": content, **flags})
        known.add(content)
        next_id = max(next_id, token_id + 1)
    return spec


def _listed_tokens(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the tokens that have ids, in their order, and then those that are only named."""
    numbered = config.get("added_tokens_decoder") or {}
    tokens = [numbered[token_id] for token_id in sorted(numbered, key=int)]
    named = [value for name, value in config.items() if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(name) or []
        named += more.values() if isinstance(more, dict) else more
    for token in named:
        fields = token if isinstance(token, dict) else {"content": token}
        tokens.append(fields | {"special": True})
    return [each for each in tokens if isinstance(each.get("content"), str) and each["content"]]
