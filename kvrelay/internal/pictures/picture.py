"""A picture that a client has sent."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256


@dataclass(frozen=True)
class Picture:
    """A file that has been decoded once without an error. It travels as it is."""

    data: bytes = field(repr=False)
    width: int  # in pixels, once it is upright
    height: int

    @cached_property
    def digest(self) -> bytes:
        return sha256(self.data).digest()
