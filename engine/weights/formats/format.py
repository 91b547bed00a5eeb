"""The formats that a matrix can be held in."""

import re
from enum import StrEnum


class WeightFormat(StrEnum):
    """Floats, codes in small groups (precision.py), rotated codes in wide ones (rotated.py), or
    one of GGUF's types (blocks.py).

    A back end lays each out in its own way. The name is part of the weight cache's key.
    """

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"
    INT4 = "int4"
    ROTATED_INT8 = "rotated_int8"
    ROTATED_INT4 = "rotated_int4"
    Q8_0 = "q8_0"
    Q5_0 = "q5_0"
    Q4_0 = "q4_0"
    IQ4_NL = "iq4_nl"
    MXFP4 = "mxfp4"
    IQ4_XS = "iq4_xs"
    Q3_K = "q3_k"
    Q4_K = "q4_k"
    Q5_K = "q5_k"
    Q6_K = "q6_k"

    @property
    def bits(self) -> int:
        """The width of a float or a code, without its scales."""
        return int(re.findall(r"\d+", self)[0])

    @property
    def is_quantized(self) -> bool:
        return self.bits <= 8

    @property
    def is_rotated(self) -> bool:
        return self.startswith("rotated_")

    @property
    def is_blocks(self) -> bool:
        return self.is_quantized and "int" not in self

    def rotated(self) -> "WeightFormat":
        """Returns the rotated format of this width. Floats and blocks stay as they are."""
        return WeightFormat(f"rotated_{self}") if self.startswith("int") else self

    def without_blocks(self) -> "WeightFormat":
        """Returns the format in groups that stands in for one of blocks. Others stay."""
        if not self.is_blocks:
            return self
        has_even_nibbles = self in (WeightFormat.Q4_0, WeightFormat.Q4_K)
        return WeightFormat.INT4 if has_even_nibbles else WeightFormat.INT8
