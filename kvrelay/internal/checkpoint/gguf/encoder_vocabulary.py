"""The parts of tokenizer.json that only BERT's kind has: WordPiece, Unigram, and a pair's frame."""

import base64
from typing import Any

from kvrelay.internal.checkpoint.gguf.header import Header

Json = dict[str, Any]

SPACE = "\u2581"  # as SentencePiece writes one


def wordpiece_token(token: str) -> str:
    """Returns WordPiece's own spelling. llama.cpp marks a word's first piece, and not the rest."""
    if token.startswith(SPACE):
        return token[1:]
    is_special = token.startswith("[") and token.endswith("]")
    return token if is_special else f"##{token}"


def wordpiece(header: Header, ids: dict[str, int], unknown: str) -> Json:
    lowercase = header.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": lowercase,
        "strip_accents": header.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase),
    }
    model = {"type": "WordPiece", "vocab": ids, "unk_token": unknown}
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    }


def unigram(header: Header, scored: list[tuple[str, float]], unknown_id: int) -> Json:
    # The table of SentencePiece's normalisation. Some files have it as signed bytes.
    table = bytes(each % 256 for each in header.items("tokenizer.ggml.precompiled_charsmap", int))
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
    has_prefix = header.get("tokenizer.ggml.add_space_prefix", bool, True)
    spaces = {"type": "Metaspace", "replacement": SPACE}
    spaces["prepend_scheme"] = "always" if has_prefix else "never"
    trims = header.get("tokenizer.ggml.remove_extra_whitespaces", bool)
    steps = [{"type": "WhitespaceSplit"}, spaces] if trims else [spaces]
    return {
        "normalizer": normalizer if table else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": spaces,
        "model": {"type": "Unigram", "vocab": scored, "unk_id": unknown_id},
    }


def pair_framing(first: tuple[str, int], last: tuple[str, int], *, as_roberta: bool) -> Json:
    """Returns the post-processor. RoBERTa's has two separators in a pair, and no token types."""
    if not as_roberta:
        return {"type": "BertProcessing", "cls": first, "sep": last}
    options = {"trim_offsets": False, "add_prefix_space": False}
    return {"type": "RobertaProcessing", "cls": first, "sep": last} | options
