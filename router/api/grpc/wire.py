"""Parses a client's message, once its parts have been counted. An empty part takes 2 bytes."""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from router.errors import InvalidRequest
from router.requests.json_body import MAX_COMMAS, MAX_CONTAINERS

M = TypeVar("M", bound=Message)

_VARINT = 0
_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type. A group's start and end have none


def parse(message_type: type[M], raw: bytes) -> M:
    """Parses a message within the limits that JSON has, or raises InvalidRequest."""
    try:
        if len(raw) > 2 * MAX_CONTAINERS:
            _PartCounter(raw).walk(message_type.DESCRIPTOR, len(raw))
        return message_type.FromString(raw)
    except (DecodeError, IndexError) as error:
        raise InvalidRequest(f"The message is not a valid {message_type.__name__}.") from error


class _PartCounter:
    def __init__(self, raw: bytes) -> None:
        self._raw = raw
        self._at = 0
        self._messages = 0
        self._strings = 0

    def walk(self, descriptor: Any, end: int) -> None:
        """Goes through one message's fields, and raises as soon as there are too many."""
        while self._at < end:
            number, wire_type = divmod(self._varint(), 8)
            if wire_type == _VARINT:
                self._varint()
            elif wire_type != _DELIMITED:
                self._at += _FIXED_BYTES.get(wire_type, 0)
            else:
                size = self._varint()
                field_end = self._at + size
                field = descriptor.fields_by_number.get(number)
                if field and field.message_type:
                    self._messages += 1
                    self.walk(field.message_type, field_end)
                else:
                    self._strings += 1
                self._check_counts()
                self._at = field_end

    def _check_counts(self) -> None:
        if self._messages > MAX_CONTAINERS:
            raise InvalidRequest(f"The request has more than {MAX_CONTAINERS} messages in it.")
        if self._strings > MAX_COMMAS:
            raise InvalidRequest(f"The request has more than {MAX_COMMAS} strings.")

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._raw[self._at]
            self._at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise DecodeError
