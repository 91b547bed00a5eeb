"""Compiles grammars with llguidance: a router to check them, and a decode node to follow them."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.checkpoint.tokenizer_spec import tokenizer_spec
from kvrelay.internal.grammar import trial as grammar_trial

MAX_GRAMMAR_BYTES = 256 * 1024
# llguidance's own limits bound the rest: 500,000 symbols, and some 20 ms of lexing for a token.
_LIMITS = LLParserLimits(verbose_errors=False)
_REASON_CHARACTERS = 500
_TAG = re.compile(r"(?=(<[^<>]+>|\[[^\[\]]+\]))")  # looks ahead, since one may hold another


class GrammarError(ValueError):
    """A grammar cannot be compiled or followed. The message is for whoever wrote it."""

    @classmethod
    def of(cls, matcher: LLMatcher) -> "GrammarError":
        reason = matcher.get_error().replace("<non-verbose/>", "").strip()
        if reason.startswith("NoExtension"):
            reason = "No token can follow it."
        return cls(reason[:_REASON_CHARACTERS])


class Grammars:
    """Compiles grammars for one model's tokenizer.

    Make it at start-up: building llguidance's tokenizer holds the GIL for a second or more.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        # Padding or truncation, left from training, would alter the text that a grammar forces.
        spec = tokenizer_spec(checkpoint)
        spec.update(padding=None, truncation=None)
        added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        tokenizer_size = max(len(spec["model"]["vocab"]), max(added.values(), default=-1) + 1)
        # A model's vocabulary is often padded past its tokenizer's, and now and then falls short.
        self.vocab_size = text_model(checkpoint.config).vocab_size or tokenizer_size
        self.eos_token_ids = _eos_token_ids(checkpoint, added)
        self._added = frozenset(added)
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = LLTokenizer(
                json.dumps(spec),
                n_vocab=max(self.vocab_size, tokenizer_size),
                eos_token=sorted(id_ for id_ in self.eos_token_ids if id_ < tokenizer_size) or None,
            )
        except ValueError as error:  # the model can still serve every other request
            self._tokenizer = f"This model's tokenizer does not work with grammars: {error}"

    @property
    def tokenizer(self) -> LLTokenizer:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        return self._tokenizer

    def compile(self, grammar: str) -> LLMatcher:
        """Compiles Lark or llguidance's JSON. It can take seconds without the GIL: use a thread."""
        data = grammar.encode(errors="replace")
        if len(data) > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"It has {len(data)} bytes, and the limit is {MAX_GRAMMAR_BYTES}.")
        if len(data) > grammar_trial.HARMLESS_BYTES and not grammar_trial.survives(data):
            seconds = grammar_trial.CPU_SECONDS
            raise GrammarError(f"It nests too deeply, or takes more than {seconds} s to compile.")
        if not self._added.isdisjoint(_TAG.findall(grammar.replace("\\", ""))):
            grammar = _without_forcing(grammar)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now, such as a grammar with no sentence
        if matcher.is_error():
            raise GrammarError.of(matcher)
        return matcher


def grammar_parts(grammar: str) -> list[dict[str, Any]]:
    """Lists the grammars in Lark text or in llguidance's JSON. The first is the top one."""
    listed = grammar.lstrip().startswith("{")
    return json.loads(grammar)["grammars"] if listed else [{"lark_grammar": grammar}]


def _without_forcing(grammar: str) -> str:
    """Wraps a grammar so that llguidance forces no tokens.

    It tokenises fixed text itself, and `<think>` would become a token without text.
    """
    parts = grammar_parts(grammar)
    name = parts[0].get("name") or "unforced"
    top = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: @{name}'}
    return json.dumps({"grammars": [top, parts[0] | {"name": name}, *parts[1:]]})


def _eos_token_ids(checkpoint: Checkpoint, added: dict[str, int]) -> frozenset[int]:
    """Returns every end token that any file names: tuned models often list theirs in only one."""
    token_ids: set[int] = set()
    generation = checkpoint.read_json("generation_config.json", required=False)
    for config in (generation, text_model(checkpoint.config).config):
        named = config.get("eos_token_id")
        token_ids.update([named] if isinstance(named, int) else named or [])
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        token = checkpoint.read_json(file, required=False).get("eos_token")
        if (text := token.get("content") if isinstance(token, dict) else token) in added:
            token_ids.add(added[text])
    return frozenset(token_ids)
