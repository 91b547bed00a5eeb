"""A checkpoint's safetensors files, as far as they can be known without torch."""

import hashlib
import json
from pathlib import Path

from kvrelay.internal.checkpoint import Checkpoint

_SAMPLE_BYTES = 4096
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


def weight_paths(checkpoint: Checkpoint) -> list[Path]:
    index = checkpoint.read_json("model.safetensors.index.json", required=False)
    names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    return [checkpoint.folder / name for name in names]


def sample_digest(checkpoint: Checkpoint) -> str:
    """Of the start of every tensor, however they are split. Empty unless all can be read."""
    samples: dict[str, bytes] = {}
    try:
        for path in weight_paths(checkpoint):
            samples |= _samples(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return ""  # a node says what is wrong when it loads them
    digest = hashlib.sha256()
    for name, sample in sorted(samples.items()):
        digest.update(name.encode(errors="replace") + sample)
    return digest.hexdigest()[:32]


def _samples(path: Path) -> dict[str, bytes]:
    """A file is the length of a JSON header, that header, and the tensors at its offsets."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _MOST_HEADER_BYTES)))
        header.pop("__metadata__", None)
        samples = {}
        for name, tensor in header.items():
            begin, end = tensor["data_offsets"]
            file.seek(8 + length + begin)
            samples[name] = file.read(min(max(end - begin, 0), _SAMPLE_BYTES))
        return samples
