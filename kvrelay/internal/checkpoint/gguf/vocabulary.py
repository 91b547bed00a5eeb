"""Makes tokenizer.json and tokenizer_config.json from a GGUF file's vocabulary."""

import logging
from typing import Any, NamedTuple

from gguf.constants import TokenType

from kvrelay.internal.checkpoint.gguf.encoder_vocabulary import (
    SPACE,
    Json,
    pair_framing,
    unigram,
    wordpiece,
    wordpiece_token,
)
from kvrelay.internal.checkpoint.gguf.header import Header
from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # and GGUF's names
# The kinds of tokenizer, each with the ids of the tokens that a file need not name.
_DEFAULT_IDS: dict[str, dict[str, int]] = {
    "gpt2": {},
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "gemma4": {},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},  # spelled as in GGUF
    "t5": {"unknown": 2, "eos": 1},
}
# A file has room for three end tokens, and often names only one. llama.cpp knows these by sight.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|end|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|observation|>"),
    *("<|return|>", "<|call|>", "<|eom|>"),
}
# Special in Gemma 4's tokenizer. llama.cpp unmarks them, which would let any text spell them.
_GEMMA4_MARKERS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
}


class _Splitting(NamedTuple):
    """How byte-level BPE cuts text into words. The file has only a name for it."""

    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # whether a word in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (f"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{signs}|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"  # as DeepSeek has it, with much else
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")
# DeepSeek LLM's words are of the letters that have a case, except these.
_NOT_IN_WORDS = "\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
_NOT_IN_WORDS += "\U00010570-\U000105bc\U00016e40-\U00016e7f\U0001d400-\U0001dfff"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NOT_IN_WORDS}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SPLITTINGS = {
    "gpt-2 olmo exaone4 granite-docling": _Splitting((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": _Splitting((_ONE_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting(_by_letters(_THREE_DIGITS), True, True),
    "dbrx smaug-bpe chatglm-bpe": _Splitting(_by_letters(_THREE_DIGITS)),
    "glm4": _Splitting(_by_letters(_THREE_DIGITS), True),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2": _Splitting(_by_letters(_ONE_DIGIT)),
    "qwen35": _Splitting(_by_letters(_ONE_DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": _Splitting(_by_case(_ONE_DIGIT), True, True),
    "gpt-4o llama4": _Splitting(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    "mpt phi-2 roberta-bpe gigachat mellum trillion a.x-4.0": _Splitting((_GPT2,)),
    "deepseek-coder": _Splitting(_DEEPSEEK_CODER),
    "deepseek-llm": _Splitting(_DEEPSEEK_LLM),
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._kind = header.get("tokenizer.ggml.model", str)
        if self._kind not in _DEFAULT_IDS:
            raise SetupError(
                f"{header.name} has a tokenizer of the kind {self._kind!r}, which is not supported."
            )
        tokens = header.items("tokenizer.ggml.tokens", str)
        types = header.items("tokenizer.ggml.token_type", int) or [TokenType.NORMAL] * len(tokens)
        if not tokens or len(types) != len(tokens):
            header.refuse(f"it has {len(tokens)} tokens, and types for {len(types)}")
        used = [token_id for token_id, kind in enumerate(types) if kind != TokenType.UNUSED]
        tokens = tokens[: max(used, default=0) + 1]  # the rest only pad the embeddings
        if self._kind == "bert":
            typed = zip(tokens, types, strict=False)
            tokens = [t if kind == TokenType.CONTROL else wordpiece_token(t) for t, kind in typed]
        self._tokens: list[str] = tokens
        self._types: list[int] = types
        self._ids = {token: token_id for token_id, token in enumerate(tokens)}
        self._added = {t: i for t, i in self._ids.items() if types[i] in _ADDED or self._is_end(t)}

    def tokenizer(self) -> Json:
        """Returns the content of tokenizer.json."""
        kinds = {"gpt2": self._byte_level, "bert": self._wordpiece, "t5": self._unigram}
        spec = kinds.get(self._kind, self._sentencepiece)()
        if self._header.get("general.architecture", str) == "bert":
            spec["post_processor"] = self._encoder_framing()
        added = [self._added_token(token, token_id) for token, token_id in self._added.items()]
        return {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added} | spec

    def tokenizer_config(self) -> Json:
        """Returns the content of tokenizer_config.json: the named tokens, and the templates."""
        ids = {f"{ours}_token": self._id_of(theirs) for ours, theirs in _NAMED_TOKENS.items()}
        config: Json = {name: self._tokens[id_] for name, id_ in ids.items() if id_ is not None}
        keys = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
        config["chat_template"] = [
            {"name": name, "template": self._header.get(f"tokenizer.{key}", str)}
            for name, key in keys.items()
        ]
        return config

    def end_token_ids(self) -> list[int]:
        named = {self._id_of(name) for name in ("eos", "eot", "eom")}
        listed = self._header.items("tokenizer.ggml.eos_token_ids", int)  # by Ollama
        known = {token_id for token, token_id in self._added.items() if self._is_end(token)}
        return sorted(each for each in {*named, *listed, *known} if each is not None)

    def yes_no_ids(self) -> Json:
        """Returns the settings of sentence-transformers' LogitScore."""
        return {"true_token_id": self._ids.get("yes"), "false_token_id": self._ids.get("no")}

    def _is_end(self, token: str) -> bool:
        if token == "<|end|>" and "<|return|>" in self._ids:  # gpt-oss goes on after it
            return False
        return token in _END_TOKENS

    def _id_of(self, name: str) -> int | None:
        default = _DEFAULT_IDS[self._kind].get(name)
        if name == "unknown" and self._kind == "t5" and TokenType.UNKNOWN in self._types:
            default = self._types.index(TokenType.UNKNOWN)  # XLM-R's files may not name it
        token_id = self._header.get(f"tokenizer.ggml.{name}_token_id", int, default)
        return token_id if token_id in range(len(self._tokens)) else None

    def _needed(self, *names: str) -> tuple[str, int]:
        """Returns the first of these tokens that the file has, and its id."""
        ids = [token_id for token_id in map(self._id_of, names) if token_id is not None]
        if not ids:
            self._header.refuse(f"it needs tokenizer.ggml.{names[-1]}_token_id")
        return self._tokens[ids[0]], ids[0]

    def _added_token(self, token: str, token_id: int) -> Json:
        special = self._types[token_id] != TokenType.USER_DEFINED or self._is_end(token)
        special |= self._kind == "gemma4" and token in _GEMMA4_MARKERS
        # Phi-3's tokens swallow the white space after them, which the file does not record.
        is_phi3 = self._kind == "llama" and "<|placeholder1|>" in self._ids
        rstrip = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        return {"id": token_id, "content": token, "special": special, "rstrip": rstrip} | flags

    def _byte_level(self) -> Json:
        splitting = self._splitting()
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        to_bytes["use_regex"] = False
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in splitting.patterns
        ]
        composes = self._header.get("tokenizer.ggml.normalizer.nfc", bool)
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "post_processor": self._framing(splitting.adds_bos),
            "decoder": to_bytes,
            "model": self._bpe(self._listed_merges(), ignore_merges=splitting.whole_words),
        }

    def _splitting(self) -> _Splitting:
        name = self._header.get("tokenizer.ggml.pre", str)
        if not name:
            log.warning(
                "%s does not say how its tokenizer splits text, so answers may be worse. Files "
                "that were converted after April 2024 do.",
                self._header.name,
            )
        for names, splitting in _SPLITTINGS.items():
            if (name or "default") in names.split():
                return splitting
        raise SetupError(
            f"{self._header.name} needs the pre-tokenizer {name!r}, which is not supported. "
            "Give the model in safetensors, whose tokenizer.json describes it."
        )

    def _sentencepiece(self) -> Json:
        has_scores = self._kind == "llama"
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._header.get("tokenizer.ggml.add_space_prefix", bool, has_scores):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self._id_of("unknown")
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": None,
            "post_processor": self._framing(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": self._bpe(
                self._merges_by_score() if has_scores else self._listed_merges(),
                byte_fallback=True,
                unk_token=None if unknown is None else self._tokens[unknown],
            ),
        }

    def _wordpiece(self) -> Json:
        unknown, _ = self._needed("unknown")
        return wordpiece(self._header, self._ids, unknown)

    def _unigram(self) -> Json:
        _, unknown_id = self._needed("unknown")
        scored = list(zip(self._tokens, self._scores(), strict=False))
        return unigram(self._header, scored, unknown_id)

    def _encoder_framing(self) -> Json:
        first = self._needed("cls", "bos")
        last = self._needed("seperator", "eos")
        return pair_framing(first, last, as_roberta=self._kind != "bert")

    def _scores(self) -> list[float]:
        scores = self._header.items("tokenizer.ggml.scores", (float, int))
        if len(scores) < len(self._tokens):
            self._header.refuse(f"it has {len(self._tokens)} tokens, and {len(scores)} scores")
        return scores

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> Json:
        return {"type": "BPE", "vocab": self._ids, "merges": merges, **options}

    def _listed_merges(self) -> list[tuple[str, str]]:
        merges = []
        for merge in self._header.items("tokenizer.ggml.merges", str):
            rest_of_left, _, right = merge[1:].partition(" ")
            merges.append((merge[:1] + rest_of_left, right))
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token with the highest score."""
        scores = self._scores()
        ids = self._ids
        return [
            (token[:cut], token[cut:])
            for token in sorted(ids, key=lambda token: -scores[ids[token]])
            if token not in self._added
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]

    def _framing(self, adds_bos: bool) -> Json | None:
        """Returns the post-processor that puts BOS before a text, or EOS after it."""
        before = self._framing_tokens("bos", adds_bos)
        after = self._framing_tokens("eos", False)
        if not before and not after:
            return None

        def framed(sequence: str) -> list[Json]:
            def pieces(tokens: list[str]) -> list[Json]:
                return [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]

            return [*pieces(before), {"Sequence": {"id": sequence, "type_id": 0}}, *pieces(after)]

        return {
            "type": "TemplateProcessing",
            "single": framed("A"),
            "pair": framed("A") + framed("B"),
            "special_tokens": {
                token: {"id": token, "ids": [self._ids[token]], "tokens": [token]}
                for token in before + after
            },
        }

    def _framing_tokens(self, name: str, by_default: bool) -> list[str]:
        token_id = self._id_of(name)
        is_added = self._header.get(f"tokenizer.ggml.add_{name}_token", bool, by_default)
        return [self._tokens[token_id]] if is_added and token_id is not None else []
