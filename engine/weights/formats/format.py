"""The formats that a matrix can be held in."""

from enum import StrEnum


class WeightFormat(StrEnum):
    """Floats, codes in small groups (precision.py), or rotated codes in wide ones (rotated.py).

    A back end lays each out in its own way. The name is part of the weight cache's key.
    """

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"
    INT4 = "int4"
    ROTATED_INT8 = "rotated_int8"
    ROTATED_INT4 = "rotated_int4"

    @property
    def bits(self) -> int:
        """The width of a float or a code, without its scales."""
        return int(self.rpartition("t")[2])

    @property
    def is_quantized(self) -> bool:
        return self.bits <= 8

    @property
    def is_rotated(self) -> bool:
        return self.startswith("rotated_")

    def rotated(self) -> "WeightFormat":
        """Returns the rotated format of this width. Floats have none, and stay as they are."""
        return WeightFormat(f"rotated_int{self.bits}") if self.is_quantized else self
