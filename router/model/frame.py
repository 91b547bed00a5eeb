"""The special tokens around an encoder's input, such as `[CLS] query [SEP] document [SEP]`.

Texts are tokenised bare and framed afterwards. So truncation never cuts a special token off, and a
query is tokenised once for all its documents.
"""

from dataclasses import dataclass, field
from typing import Self

from router.model.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on. Its next token is "yes" or "no".
_YES_NO_BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_YES_NO_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
YES_NO_QUERY = "<Instruct>: {instruction}\n<Query>: {query}\n"
YES_NO_DOCUMENT = "<Document>: {document}"
YES_NO_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True, kw_only=True)
class Frame:
    before: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)  # the two texts of a pair
    after: list[int] = field(default_factory=list)
    second_type: int = 0  # the token type of a pair's second text, and of what follows it

    @classmethod
    def of_text(cls, tokenizer: Tokenizer) -> Self:
        framed = tokenizer.encode("a", add_special_tokens=True)
        before, after = _split_at(framed, tokenizer.encode("a", add_special_tokens=False))
        return cls(before=before, after=after)

    @classmethod
    def of_pair(cls, tokenizer: Tokenizer) -> Self:
        framed, token_types = tokenizer.encode_pair("a", "a")
        text = tokenizer.encode("a", add_special_tokens=False)
        before, rest = _split_at(framed, text)
        between, after = _split_at(rest, text)
        return cls(before=before, between=between, after=after, second_type=token_types[-1])

    @classmethod
    def of_yes_no(cls, tokenizer: Tokenizer) -> Self:
        return cls(
            before=tokenizer.encode(_YES_NO_BEFORE, add_special_tokens=False),
            after=tokenizer.encode(_YES_NO_AFTER, add_special_tokens=False),
        )

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int] | None = None) -> list[int]:
        return self.before + first + self.between + (second or []) + self.after

    def token_types(self, first: list[int], second: list[int]) -> bytes:
        """Returns the type of each token of a framed pair, or nothing if all are 0."""
        if not self.second_type:
            return b""
        leading = len(self.before) + len(first) + len(self.between)
        return bytes(leading) + bytes([self.second_type]) * (len(second) + len(self.after))

    def inside(self, token_ids: list[int]) -> list[int] | None:
        """Returns one text's tokens without the frame, or None if they are not in it."""
        text = token_ids[len(self.before) : len(token_ids) - len(self.after)]
        return text if self.around(text) == token_ids else None


def _split_at(token_ids: list[int], text: list[int]) -> tuple[list[int], list[int]]:
    start = token_ids.index(text[0])
    return token_ids[:start], token_ids[start + len(text) :]
