"""A checkpoint's weight files, as far as they can be known without torch."""

import hashlib
import json
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.model_files import (
    WEIGHT_INDEX,
    refuse_lfs_pointer,
    refuse_other_formats,
)
from kvrelay.internal.errors import SetupError

_SAMPLE_BYTES = 4096
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    start: int  # in the file
    size: int


def read_header(file: BinaryIO) -> dict[str, Entry]:
    """Returns where each tensor is. A file is a JSON header's length, that header, and the data."""
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    entries = {}
    for name, tensor in header.items():
        begin, end = tensor["data_offsets"]
        entries[name] = Entry(tensor["dtype"], tensor["shape"], 8 + length + begin, end - begin)
    return entries


def checked_weight_paths(checkpoint: Checkpoint) -> list[Path]:
    """Returns the weight files, or explains what an interrupted or a wrong download has left."""
    folder = checkpoint.folder
    paths = checkpoint.weight_paths()
    if checkpoint.gguf:
        checkpoint.gguf.check_whole()
        return paths
    if missing := [path for path in paths if not path.is_file()]:
        if (folder / WEIGHT_INDEX).exists():
            share = f"{len(missing)} of the {len(paths)} files that {WEIGHT_INDEX} lists"
            raise SetupError(f"{missing[0]} is missing ({share}). Download the model again.")
        refuse_other_formats(str(folder), checkpoint.file_names())
        raise SetupError(f"{missing[0]} is missing, and so is {WEIGHT_INDEX}. Download the model.")
    for path in paths:
        refuse_lfs_pointer(path)
        refuse_cut_off(path)
    return paths


def refuse_cut_off(path: Path) -> None:
    try:
        with path.open("rb") as file:
            whole = max((e.start + e.size for e in read_header(file).values()), default=0)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except _DAMAGE as error:
        raise SetupError(
            f"{path} is cut off or is not safetensors: it has no whole header. Download it again."
        ) from error
    if (size := path.stat().st_size) < whole:
        raise SetupError(f"{path} is cut off, at {size:,} of {whole:,} bytes. Download it again.")


def sample_digest(checkpoint: Checkpoint) -> str:
    """Hashes the start of every tensor, however they are split. "" unless all can be read."""
    samples: dict[str, bytes] = {}
    try:
        if checkpoint.gguf:
            checkpoint.gguf.check_whole()
        for part, path in enumerate(checkpoint.weight_paths()):
            with path.open("rb") as file:
                samples |= _samples(file, _entries(checkpoint, part, file))
    except (*_DAMAGE, OSError, SetupError):
        return ""  # a node says what is wrong when it loads them
    digest = hashlib.sha256()
    for name, sample in sorted(samples.items()):
        digest.update(name.encode(errors="replace") + sample)
    return digest.hexdigest()[:32]


def _entries(checkpoint: Checkpoint, part: int, file: BinaryIO) -> dict[str, Entry]:
    if not checkpoint.gguf:
        return read_header(file)
    tensors = checkpoint.gguf.header.tensors.items()
    return {name: Entry(t.type, t.shape, t.start, t.size) for name, t in tensors if t.part == part}


def _samples(file: BinaryIO, entries: dict[str, Entry]) -> dict[str, bytes]:
    samples = {}
    for name, entry in entries.items():
        file.seek(entry.start)
        samples[name] = file.read(min(max(entry.size, 0), _SAMPLE_BYTES))
    return samples
