"""Makes tokenizer.json and tokenizer_config.json from a GGUF file's vocabulary."""

import logging
from typing import Any, NamedTuple

from gguf.constants import TokenType

from kvrelay.internal.checkpoint.gguf.header import Header
from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)

Json = dict[str, Any]

_SPACE = "\u2581"  # as SentencePiece writes one
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # and GGUF's names
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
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


_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SPLITTINGS = {
    "gpt-2 olmo exaone4 granite-docling": _Splitting((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": _Splitting((_ONE_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting(_by_letters(_THREE_DIGITS), True, True),
    "dbrx smaug-bpe chatglm-bpe": _Splitting(_by_letters(_THREE_DIGITS)),
    "glm4": _Splitting(_by_letters(_THREE_DIGITS), True),
    "qwen2 deepseek-r1-qwen megrez": _Splitting(_by_letters(_ONE_DIGIT)),
    "qwen35": _Splitting(_by_letters(_ONE_DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": _Splitting(_by_case(_ONE_DIGIT), True, True),
    "gpt-4o llama4": _Splitting(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._kind = header.get("tokenizer.ggml.model", str)
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise SetupError(
                f"{header.name} has a tokenizer of the kind {self._kind!r}, which is not supported."
            )
        tokens = header.items("tokenizer.ggml.tokens", str)
        types = header.items("tokenizer.ggml.token_type", int) or [TokenType.NORMAL] * len(tokens)
        if not tokens or len(types) != len(tokens):
            header.refuse(f"it has {len(tokens)} tokens, and types for {len(types)}")
        used = [token_id for token_id, kind in enumerate(types) if kind != TokenType.UNUSED]
        tokens = tokens[: max(used, default=0) + 1]  # the rest only pad the embeddings
        self._tokens: list[str] = tokens
        self._types: list[int] = types
        self._ids = {token: token_id for token_id, token in enumerate(tokens)}
        self._added = {t: i for t, i in self._ids.items() if types[i] in _ADDED or self._is_end(t)}

    def tokenizer(self) -> Json:
        """Returns the content of tokenizer.json."""
        spec = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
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

    def _is_end(self, token: str) -> bool:
        if token == "<|end|>" and "<|return|>" in self._ids:  # gpt-oss goes on after it
            return False
        return token in _END_TOKENS

    def _id_of(self, name: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(name) if self._kind == "llama" else None
        token_id = self._header.get(f"tokenizer.ggml.{name}_token_id", int, default)
        return token_id if token_id in range(len(self._tokens)) else None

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
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._header.get("tokenizer.ggml.add_space_prefix", bool, has_scores):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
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
        scores = self._header.items("tokenizer.ggml.scores", (float, int))
        if len(scores) < len(self._tokens):
            self._header.refuse(f"it has {len(self._tokens)} tokens, and {len(scores)} scores")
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
