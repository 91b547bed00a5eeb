"""A weight file is read as the safetensors library reads it, or refused with a SetupError.

An input is a header, then a zero byte and the tensors' data. The header's length is put in front
of it. An input that does not start with a brace or a bracket is the whole file.
"""

import json
import tempfile
from pathlib import Path

import safetensors
import torch

from engine.weights.sources.tensor_files import TensorFiles
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.weight_files import checked_weight_paths, sample_digest
from kvrelay.internal.errors import SetupError

_FOLDER = tempfile.TemporaryDirectory()


def _tensor(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def _seed(header, size=0):
    return json.dumps(header).encode() + b"\0" + bytes(range(size))


SEEDS = [
    b"",
    b"version https://git-lfs.github.com/spec/v1\n",
    (2).to_bytes(8, "little") + b"{}",
    _seed({"a": _tensor("F32", [2, 2], 0, 16)}, 16),
    _seed({"a": _tensor("BF16", [2], 4, 8), "b": _tensor("I32", [], 0, 4)}, 8),
    _seed({"__metadata__": {"format": "pt"}, "é": _tensor("U16", [1], 0, 2)}, 2),
    _seed({"a": _tensor("F16", [0, 3], 0, 0), "b": _tensor("BOOL", [1], 0, 1)}, 1),
    _seed({"a": _tensor("F32", [4], 0, 16)}, 9),
    _seed({"a": ["U8", [1], [0, 1]]}, 1),
    _seed({"a": _tensor("U8", [1], 0.5, 1e308)}, 1),
    b"[" * 2000,
]
WORDS = [
    *('"dtype":', '"shape":', '"data_offsets":', '"__metadata__":', "null", "true", "[]", "{}"),
    *('"F64"', '"F8_E4M3"', '"F4"', '"I8"', "-1", "1e999", "NaN", "0.5", r"\ud800", str(2**63)),
]


def check(data):
    content = data
    if data.startswith((b"{", b"[")):
        header, _, tensors = data.partition(b"\0")
        content = len(header).to_bytes(8, "little") + header + tensors
    checkpoint = Checkpoint(Path(_FOLDER.name))
    (checkpoint.folder / "model.safetensors").write_bytes(content)

    digest = sample_digest(checkpoint)  # a router calls only this, and it never raises
    try:
        files = TensorFiles(checked_weight_paths(checkpoint))
    except SetupError as error:
        assert "model.safetensors" in str(error)
        return
    assert len(digest) == 32
    expected = dict(safetensors.deserialize(content))
    assert files.keys() == expected.keys()
    for name, tensor in files.items():
        assert list(tensor.shape) == expected[name]["shape"]
        assert b"".join(tensor.chunks()) == expected[name]["data"]
        if isinstance(tensor.dtype, torch.dtype) and tensor.size:
            assert tensor.read().shape == tensor.shape
