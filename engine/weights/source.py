"""Where weights come from: a checkpoint's safetensors files, or a random generator."""

from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.ops.program import Matrix, Vector
from kvrelay.internal.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from kvrelay.internal.weight_files import weight_paths

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Source(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def digest(self) -> str:
        """Names the content, however it is split into files."""

    def stamp(self) -> str:
        """Changes whenever the content may have. Unlike the digest, it costs no reading."""


def read_matrix(source: Source, matrix: Matrix) -> Tensor:
    parts = [source.read(name, (size, matrix.inputs)) for name, size in matrix.parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def read_vector(source: Source, vector: Vector) -> Tensor:
    return torch.cat([source.read(name, (size,)) for name, size in vector.parts]).float()


class Safetensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._paths = weight_paths(checkpoint)
        self._homes = {name: path for path in self._paths for name in _tensor_names(path)}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._homes:
            raise SetupError(f"The checkpoint lacks the tensor {name}, which config.json implies.")
        tensor = self._tensor(name)
        if tensor.shape != shape or tensor.dtype not in _FLOATS:
            raise SetupError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json implies floats of {list(shape)}."
            )
        return tensor

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for name in sorted(self._homes):
            tensor = self._tensor(name)
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def stamp(self) -> str:
        stats = [path.stat() for path in self._paths]
        return repr([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])

    def _tensor(self, name: str) -> Tensor:
        # Opened anew each time, so that the pages of a tensor are unmapped along with it.
        with safe_open(self._homes[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def _tensor_names(path: Path) -> list[str]:
    if not path.is_file():
        raise SetupError(f"{path} is missing. Weights must be in the safetensors format.")
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Download it again.") from error


class RandomWeights:
    """The same on every node, and scaled so that activations stay near 1."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        if len(shape) == 1:
            return torch.empty(shape).uniform_(0.5, 1.5, generator=generator)
        bound = (3 / shape[1]) ** 0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def digest(self) -> str:
        return "dummy"

    def stamp(self) -> str:
        return "dummy"
