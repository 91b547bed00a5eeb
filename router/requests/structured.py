"""The formats that an answer can be held to, and their grammars."""

import json
import re
from typing import Any, Literal, Self

import llguidance
from pydantic import Field, field_validator, model_validator

from kvrelay.internal.grammar.compiler import MAX_GRAMMAR_BYTES, GrammarError
from kvrelay.internal.grammar.json_schema import prepared
from router.requests.json_body import read_json
from router.requests.schema import FailFastList, Json, Schema

# Bounded, since a weak model that may pad for ever sometimes does.
_WHITESPACE = r"[ \t\n]{1,40}"
_SCHEMA_KEYWORDS = {
    "type",
    "properties",
    "items",
    "enum",
    "const",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
}
_LARK_START = re.compile(r"^[ \t]*[?!]start\s*:", re.MULTILINE)  # llguidance takes these for GBNF


class StructuredOutputs(Schema):
    """As vLLM spells it. At most one format may be set."""

    json_schema: Json | None = Field(default=None, validation_alias="json")
    strict: bool = False  # a keyword of the schema that cannot be enforced is an error
    json_object: bool = False
    regex: str | None = None
    choice: FailFastList[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None  # Lark or GBNF
    structural_tag: None = None  # named, so that it is refused and not ignored
    disable_additional_properties: Literal[False] = False  # likewise
    disable_any_whitespace: bool = False
    whitespace_pattern: str = _WHITESPACE

    @field_validator("json_schema", mode="before", json_schema_input_type=Json | str | None)
    @classmethod
    def _may_be_text(cls, schema: Any) -> Any:
        return read_json(schema, "The schema") if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        if self._count() > 1:
            raise ValueError("Give only one of json, json_object, regex, choice and grammar")
        return self

    def __bool__(self) -> bool:
        return bool(self._count())

    def to_grammar(self) -> str | None:
        """Returns the grammar in llguidance's format, or None if none is set.

        It is not yet compiled, but loosening a schema blocks.
        """
        try:
            if self.json_object or self.json_schema is not None:
                return self._json_grammar()
            if self.regex is not None:
                # Or \d would match the digits of every script.
                return f"start: /{llguidance.regex_to_lark(self.regex, use_ascii='d')}/"
            if self.choice is not None:
                choices = (json.dumps(each, ensure_ascii=False) for each in self.choice)
                # As one terminal, since a rule with thousands of branches is over the limits.
                return f"start: CHOICE\nCHOICE: {' | '.join(choices)}"
            if self.grammar is not None:
                if len(self.grammar) > MAX_GRAMMAR_BYTES:  # GBNF is converted in Python
                    raise ValueError(f"It is over the limit of {MAX_GRAMMAR_BYTES} bytes.")
                if _LARK_START.search(self.grammar):
                    return llguidance.grammar_from("lark", self.grammar)
                return llguidance.grammar_from("grammar", self.grammar)
        except ValueError as error:
            raise GrammarError(str(error)[:500]) from error
        return None

    def _json_grammar(self) -> str:
        schema = {"type": "object"} if self.json_schema is None else self.json_schema
        spacing: Json = {"whitespace_pattern": self.whitespace_pattern}
        if self.disable_any_whitespace:
            spacing = {"whitespace_flexible": False}
        schema = prepared(schema, spacing, strict=self.strict)
        return json.dumps({"grammars": [{"json_schema": schema}]})

    def _count(self) -> int:
        formats = (self.json_schema, self.regex, self.choice, self.grammar)
        return sum(each is not None for each in formats) + self.json_object


class NamedSchema(Schema):
    json_schema: Json = Field({"type": "object"}, validation_alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    """As OpenAI spells it, or with the schema where llama.cpp and others take it."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_schema(cls, fields: Any) -> Any:
        match fields:
            case {"json_schema": dict(inner)}:
                if inner.get("schema") is None and not _SCHEMA_KEYWORDS.isdisjoint(inner):
                    return fields | {
                        "json_schema": {"schema": inner, "strict": inner.get("strict")}
                    }
            case {"schema": schema} | {"value": schema} if schema is not None:
                return fields | {"json_schema": {"schema": schema, "strict": fields.get("strict")}}
        return fields

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('The type json_schema needs "json_schema": {"schema": {...}}')
        return self

    def as_fields(self) -> Json:
        """Returns the same format as fields of StructuredOutputs."""
        is_plain_text = self.type == "text" and "type" in self.model_fields_set
        if self.json_schema and not is_plain_text:
            return {"json": self.json_schema.json_schema, "strict": self.json_schema.strict}
        return {"json_object": True} if self.type == "json_object" else {}
