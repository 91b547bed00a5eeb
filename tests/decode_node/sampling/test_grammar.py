import json
import shutil

import pytest

from engine.sampling.guide import GrammarGuide
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.grammar.compiler import MAX_GRAMMAR_BYTES, GrammarError, Grammars


def chain(name, links):
    params = [f"{name}{i}: {name}{i + 1}" for i in range(links)]
    return "\n".join([f"start: <[5]> {name}0", *params, f'{name}{links}: "x"'])


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('start: "a" (', "Expected token"),
        ("start: <nothing>", "unknown special token"),
        ("start: start", "No token can follow"),
        ('{"grammars": [{"json_schema": {"type": "x"}}]}', "Invalid type"),
        ("é" * (MAX_GRAMMAR_BYTES // 2 + 1), f"the limit is {MAX_GRAMMAR_BYTES}"),
        (chain("a", 14000), "nests too deeply"),
        (chain("A", 14000), "nests too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_grammar_is_refused_with_a_reason(grammars, grammar, reason):
    with pytest.raises(GrammarError, match=reason):
        grammars.compile(grammar)


def test_a_large_grammar_compiles(grammars):
    matcher = grammars.compile("start: " + " | ".join(f'"word {i}"' for i in range(1000)))
    assert matcher.consume_tokens(grammars.tokenizer.tokenize_str("word 999"))
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('start: "a <filename> b"', "a <filename> b"),
        (r"start: /<\|im_end\|>/", "<|im_end|>"),
        ('{"grammars": [{"json_schema": {"const": "<reponame>"}}]}', '"<reponame>"'),
    ],
)
def test_fixed_text_may_spell_an_added_token(grammars, grammar, text):
    guide, tokens = GrammarGuide(grammars, grammar, [], []), []
    while not guide.ended:
        tokens.append(int(guide.allowed.argmax()))
        guide.advance(tokens[-1])
    assert grammars.tokenizer.decode_str(tokens) == text
    assert not any(map(grammars.tokenizer.is_special_token, tokens))


def changed(model, folder, name, **fields):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / name).write_text(json.dumps(Checkpoint(model).read_json(name) | fields))
    return Grammars(Checkpoint(folder))


@pytest.mark.parametrize("size", [49000, 49280])
def test_the_model_need_not_have_as_many_tokens_as_its_tokenizer(tiny_model, tmp_path, size):
    grammars = changed(tiny_model, tmp_path / "m", "config.json", vocab_size=size, eos_token_id=[7])
    assert (grammars.vocab_size, grammars.eos_token_ids) == (size, {2, 7})
    assert len(grammars.compile('start: "a"').compute_bitmask()) * 8 >= size


def test_a_tokenizer_that_llguidance_refuses_fails_only_grammars(tiny_model, tmp_path):
    grammars = changed(tiny_model, tmp_path / "m", "tokenizer.json", decoder=None)
    with pytest.raises(GrammarError, match="does not work with grammars"):
        grammars.compile('start: "a"')
