"""The base of everything that is parsed from a client."""

from itertools import filterfalse
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import ErrorDetails, core_schema

from router.errors import InvalidRequest

_Item = TypeVar("_Item")

Json = dict[str, Any]
# Stops at the first wrong item: describing a million would hold up every stream for seconds.
FailFastList = Annotated[list[_Item], Field(fail_fast=True)]
# A field that the router sets itself. It is neither validated nor shown in the OpenAPI description.
Unparsed = Annotated[
    _Item, GetPydanticSchema(lambda *_: core_schema.any_schema()), SkipJsonSchema()
]


class Schema(BaseModel):
    """Client input. Null means absent, and an unknown field is ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, fields: Json) -> Self:
        """Validates the fields, or raises an InvalidRequest that names the first wrong one."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            errors = error.errors()
            first = next(filterfalse(_faults_a_list_as_string, errors), errors[0])
            param = ".".join(str(part)[:64] for part in first["loc"] if not _is_label(part))
            reason = first["msg"].removeprefix("Value error, ")
            raise InvalidRequest(f"{param}: {reason}.", param=param) from error

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        return {name: _int_if_whole(value) for name, value in fields.items() if value is not None}


def _is_label(part: int | str) -> bool:
    """Whether a part of an error's path is pydantic's name for a union's member, as list[str]."""
    return part == "str" or "[" in str(part)


def _faults_a_list_as_string(error: ErrorDetails) -> bool:
    """Whether it only says that a list is no string. Its union's next error names the item."""
    return error["loc"][-1:] == ("str",) and isinstance(error["input"], list)


def _int_if_whole(value: Any) -> Any:
    """Turns 100.0 into 100. JSON has one kind of number, and some clients write a count so."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
