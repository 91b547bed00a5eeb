"""Requests to embed or to score, as every front gives them, and their inputs once tokenised."""

from array import array
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from router.errors import InvalidRequest
from router.requests.options import Priority, TokenId
from router.requests.schema import FailFastList, Json, Schema

MAX_INPUTS = 2048  # as in OpenAI's API
MAX_DOCUMENTS = 10_000  # as in Cohere's
# A query is repeated for each document, so the size of the body does not bound this.
MAX_TOKENS = 4_000_000


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _text_of(document: Any) -> Any:
    """Takes a document in Cohere's older form too, which is an object with `text`."""
    if not isinstance(document, dict):
        return document
    if "text" not in document:
        raise ValueError('Input should be a string, or an object with "text"')
    return document["text"]


_Text = Annotated[str, BeforeValidator(_text_of)]
_Texts = Annotated[FailFastList[_Text], Field(min_length=1, max_length=MAX_DOCUMENTS)]
_TextOrTexts = Annotated[_Texts, BeforeValidator(_as_list, json_schema_input_type=str | list[str])]


class EncodeOptions(Schema):
    model: str = ""  # empty means the first one that can do the task
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # keeps the first; -1 is all that fit
    priority: Priority = 0

    def without_texts(self) -> Self:
        """Returns what the reply needs. Texts as objects take many times the body's size."""
        lists: Json = {name: [] for name, value in self if isinstance(value, list)}
        return self.model_copy(update=lists)


class EmbedOptions(EncodeOptions):
    input: FailFastList[str | FailFastList[TokenId]] = Field(min_length=1, max_length=MAX_INPUTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    # By default a text gets them, and token ids must have them.
    add_special_tokens: bool | None = None
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "use_activation")
    )

    @field_validator(
        "input", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]]
    )
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if is_token_ids else _as_list(value)


class PairOptions(EncodeOptions):
    """A request to score pairs of a query and a document."""

    instruction: str | None = None
    max_tokens_per_doc: int | None = Field(None, ge=1)
    use_activation: bool = True  # otherwise scores are logits

    def pairs(self) -> list[tuple[str, str]]:
        raise NotImplementedError


class RerankOptions(PairOptions):
    query: str
    documents: _Texts
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))  # 0 is all
    return_documents: bool = False

    def pairs(self) -> list[tuple[str, str]]:
        return [(self.query, document) for document in self.documents]

    def without_texts(self) -> Self:
        return self if self.return_documents else super().without_texts()


class ScoreOptions(PairOptions):
    """vLLM's /score, with the names that its releases have had."""

    text_1: _TextOrTexts = Field(
        validation_alias=AliasChoices("text_1", "data_1", "queries", "query")
    )
    text_2: _TextOrTexts = Field(
        validation_alias=AliasChoices("text_2", "data_2", "documents", "items")
    )

    def pairs(self) -> list[tuple[str, str]]:
        queries = self.text_1 * len(self.text_2) if len(self.text_1) == 1 else self.text_1
        if len(queries) != len(self.text_2):
            raise InvalidRequest(
                f"Give one query, or as many as there are documents. There are {len(queries)} "
                f"queries (text_1) and {len(self.text_2)} documents (text_2).",
                param="text_1",
            )
        return list(zip(queries, self.text_2, strict=True))


@dataclass
class Inputs:
    """Tokenised inputs, end to end."""

    token_ids: "array[int]" = field(default_factory=lambda: array("I"))
    token_type_ids: bytearray = field(default_factory=bytearray)  # empty if all are 0
    lengths: list[int] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return len(self.token_ids) * self.token_ids.itemsize + len(self.token_type_ids)

    def append(self, token_ids: list[int], token_type_ids: bytes = b"") -> None:
        if len(self.token_ids) + len(token_ids) > MAX_TOKENS:
            raise InvalidRequest(f"The request has more than {MAX_TOKENS} tokens. Split it.")
        self.token_ids.extend(token_ids)
        self.token_type_ids += token_type_ids
        self.lengths.append(len(token_ids))
