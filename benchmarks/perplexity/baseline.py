"""A text's tokens and their float32 logprobs, in a file that llama-perplexity can read too.

The file is what its `--kl-divergence-base` takes, so both engines score the very same tokens. After
a header and the tokens, each scored position has a scale, an offset and 16 bits for each logprob.
"""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

# Logprobs below minus this are too coarse in the file, and are left out of a divergence.
LOGPROB_RANGE = 16.0

_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3i")  # the magic, a piece's tokens, the vocabulary's size, the pieces
_HIGHEST_CODE = 65535


class Baseline(NamedTuple):
    pieces: list[list[int]]
    rows: np.ndarray  # [piece, scored position], of `_row_type`
    vocabulary: int

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(_MAGIC):
                raise ValueError(f"{path} is not a file of logprobs.")
            _, length, vocabulary, count = _HEADER.unpack(header)
            pieces = np.fromfile(file, "<i4", count * length).reshape(count, length)
            rows = np.fromfile(file, _row_type(vocabulary)).reshape(count, -1)
        return cls(pieces.tolist(), rows, vocabulary)

    def logprobs(self, piece: int) -> Tensor:
        """Returns [scored position, vocabulary]."""
        rows = self.rows[piece]
        codes = rows["codes"][:, : self.vocabulary]
        return torch.from_numpy(codes * rows["scale"][:, None] + rows["offset"][:, None])


def write_baseline(path: Path, pieces: list[list[int]], logprobs: Iterable[Tensor]) -> None:
    """`logprobs` has [scored position, vocabulary] for each piece."""
    encoded = []
    for each in logprobs:
        vocabulary = each.shape[1]
        encoded.append(_encode(each.numpy()))
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, len(pieces[0]), vocabulary, len(pieces)))
        np.array(pieces, "<i4").tofile(file)
        for rows in encoded:
            rows.tofile(file)


def _encode(logprobs: np.ndarray) -> np.ndarray:
    positions, vocabulary = logprobs.shape
    rows = np.zeros(positions, _row_type(vocabulary))
    rows["scale"] = LOGPROB_RANGE / _HIGHEST_CODE
    rows["offset"] = logprobs.max(1) - LOGPROB_RANGE
    codes = (logprobs - rows["offset"][:, None]) / rows["scale"][:, None]
    rows["codes"][:, :vocabulary] = codes.round().clip(0, _HIGHEST_CODE)
    return rows


def _row_type(vocabulary: int) -> np.dtype:
    even = vocabulary + vocabulary % 2
    return np.dtype([("scale", "<f4"), ("offset", "<f4"), ("codes", "<u2", even)])
