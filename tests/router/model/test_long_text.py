"""Slices give what the library gives for the whole."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from router.model import long_text, tokenizer
from router.model.tokenizer import Tokenizer

WORDS = ["the", " cat", " ", "  ", "\n", "é", "e\u0301", "🦩", "12345", "日本", "<s>", ".", " a"]


def sentencepiece():
    """Puts a space before the text, has a BOS, and spells rare characters as bytes."""
    merges = [("▁", "▁"), ("▁", "a"), ("t", "h"), ("th", "e")]
    pieces = ["<s>", *"▁athec.", *map("".join, merges), *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    described = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    described.add_special_tokens(["<s>"])
    described.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    described.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    described.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(described)


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_slices_leave_no_seam(served_model, monkeypatch, kind):
    subject = served_model.tokenizer if kind == "byte level" else sentencepiece()
    choose = random.Random(0).choices
    plain = [word for word in WORDS if word != "<s>"]
    texts = ["".join(choose(words, k=6000)) for words in (WORDS, plain)]
    texts += [" " * 50_001, "🦩" * 4000]
    whole = [subject.encode(text, add_special_tokens=True) for text in texts]
    monkeypatch.setattr(tokenizer, "_SLICE", 100)
    monkeypatch.setattr(long_text, "WINDOW", 2000)
    monkeypatch.setattr(long_text, "_DECODED_TOKENS", 101)
    for text, token_ids in zip(texts, whole, strict=True):
        assert subject.encode(text, add_special_tokens=True) == token_ids
        assert long_text.decode_in_slices(token_ids, subject.decode) == subject.decode(token_ids)
