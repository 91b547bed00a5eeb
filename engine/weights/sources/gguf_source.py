"""A GGUF file's tensors, under the names and in the order of the checkpoint that it came from."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from engine.graph.program import Matrix, Program, Table, Vector
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import as_floats, bits_per_weight
from engine.weights.formats.stored import Floats, Rows, Stored
from engine.weights.sources.gguf_types import FLOAT_TYPES, open_type
from engine.weights.sources.scheme import Scheme
from engine.weights.sources.tensor_files import FileTensor, digest_of, stamp_of
from kvrelay.internal.checkpoint.gguf.architecture import Location
from kvrelay.internal.checkpoint.gguf.file import GgufFile
from kvrelay.internal.errors import SetupError
from kvrelay.internal.units import format_size

log = logging.getLogger(__name__)

_WIDENED = 1.15  # times its size in the file, from which a type is worth a line in the log


class GgufSource:
    """Opening a weight needs only the file's header."""

    scheme: Scheme | None = None

    def __init__(self, file: GgufFile, config: dict[str, object]) -> None:
        self._file = file
        self._config = config
        self._name = file.header.name
        self._tensors = {
            name: FileTensor(name, kind, tuple(shape), file.paths[part], start, size)
            for name, (kind, shape, part, start, size) in file.header.tensors.items()
        }

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        origin, expert = self._locate(name)
        values = torch.cat([_all_floats(self._tensors[each], expert) for each in origin.names])
        if origin.rows:
            values = values[self._order(name, len(values))]
        if origin.undo:
            values = torch.from_numpy(origin.undo(values.numpy()))
        if values.numel() != math.prod(shape):
            raise self._mismatch(name, shape)
        return values.reshape(shape)

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        origin, expert = self._locate(name)
        expert = index if expert is None else expert
        tensors = [_at_least_2d(self._tensors[each]) for each in origin.names]
        if any(not _is_matrix(tensor, shape[1], expert) for tensor in tensors):
            raise self._mismatch(name, shape)
        heights = [tensor.shape[-2] for tensor in tensors]
        order = self._order(name, sum(heights))
        if len(order) != shape[0]:
            raise self._mismatch(name, shape)

        contents = [_row_bytes(tensor, expert) for tensor in tensors]
        types = [str(tensor.dtype) for tensor in tensors]
        if len(set(types)) == 1:
            return open_type(types[0], _stacked(contents, heights, order), shape[1])
        floats = [_floats(*pair, shape[1]) for pair in zip(types, contents, strict=True)]
        return Floats(_stacked(floats, heights, order), WeightFormat.INT8)

    def digest(self) -> str:
        return digest_of(self._tensors.values())

    def stamp(self) -> str:
        return stamp_of(self._file.paths)

    def refuse_unused(self, program: Program) -> None:
        """Refuses a file with a tensor that the program leaves out, such as a shared expert."""
        used = self._used_tensors(set(_names(program)))
        may_be_unused = self._file.unused_prefixes()
        for name in sorted(self._tensors.keys() - used):
            if not name.startswith(may_be_unused):
                raise SetupError(
                    f"{self._name} has the tensor {name}, which is not implemented for its "
                    f"architecture, {self._file.architecture_name}."
                )

    def log_widened(self, formats: Mapping[Matrix, WeightFormat]) -> None:
        """Says what each quantised type costs that is held in a wider format."""
        weights: Counter[tuple[str, WeightFormat]] = Counter()
        bits = {}  # for each weight, in the file
        for matrix, format in formats.items():
            if matrix.exact:  # small, and never quantised
                continue
            for name, outputs in matrix.parts:
                tensor = self._tensors[self._locate(name).origin.names[0]]
                weights[str(tensor.dtype), format] += outputs * matrix.inputs
                bits[tensor.dtype] = 8 * tensor.size / math.prod(tensor.shape)
        for (kind, format), count in weights.items():
            if kind not in FLOAT_TYPES and bits_per_weight(format) > _WIDENED * bits[kind]:
                log.warning(
                    "%s weights are widened to %s, so they take %s instead of the file's %s, "
                    "and decode that much more slowly.",
                    kind,
                    format,
                    format_size(int(count * bits_per_weight(format) / 8)),
                    format_size(int(count * bits[kind] / 8)),
                )

    def _used_tensors(self, names: set[str]) -> set[str]:
        return {each for name in names for each in self._locate(name).origin.names}

    def _locate(self, name: str) -> Location:
        if location := self._file.architecture.locate(name, self._tensors):
            return location
        raise SetupError(
            f"{self._name} has no tensor for {name}, which its metadata implies. "
            "Check any --hf-overrides, or download it again."
        )

    def _order(self, name: str, count: int) -> Tensor:
        """Returns which of the file's `count` rows each of the checkpoint's is."""
        rows = self._locate(name).origin.rows
        order = torch.tensor(rows(self._config)) if rows else torch.arange(count)
        if order.max() >= count:
            raise self._mismatch(name, (len(order),))
        return order

    def _mismatch(self, name: str, shape: tuple[int, ...]) -> SetupError:
        found = " and ".join(str(self._tensors[each]) for each in self._locate(name).origin.names)
        return SetupError(
            f"In {self._name}, {found}, but its metadata implies {list(shape)} for {name}. "
            "Check any --hf-overrides, or download it again."
        )


def _names(program: Program) -> Iterator[str]:
    args = [arg for instruction in program.instructions for arg in instruction.args.values()]
    yield from (arg.name for arg in args if isinstance(arg, Table))
    vectors = [arg for arg in args if isinstance(arg, Vector)]
    yield from (name for vector in vectors for name, _ in vector.parts)
    yield from (name for matrix in program.matrices for name, _ in matrix.parts)


def _at_least_2d(tensor: FileTensor) -> FileTensor:
    """Restores a matrix of one row, which llama-quantize saves as a vector."""
    return tensor._replace(shape=(1, *tensor.shape)) if len(tensor.shape) == 1 else tensor


def _is_matrix(tensor: FileTensor, inputs: int, expert: int | None) -> bool:
    """Whether it is one with so many inputs, or with `expert` a stack that has such a slice."""
    if expert is None:
        return tensor.shape[1:] == (inputs,)
    return tensor.shape[2:] == (inputs,) and expert < tensor.shape[0]


def _row_bytes(tensor: FileTensor, expert: int | None = None) -> Rows:
    """Serves the bytes of a tensor's rows, or those of one slice. They may come in any order."""
    if expert is not None:
        tensor = tensor.sliced(expert, expert + 1)
    count = math.prod(tensor.shape[:-1])
    content = tensor._replace(dtype=torch.uint8, shape=(count, tensor.size // count))

    def read(rows: Tensor) -> Tensor:
        first = int(rows.min())
        return content.sliced(first, int(rows.max()) + 1).read().index_select(0, rows - first)

    return read


def _floats(kind: str, content: Rows, inputs: int) -> Rows:
    stored = open_type(kind, content, inputs)
    return lambda rows: as_floats(stored.read(rows, WeightFormat.FLOAT32), inputs)


def _all_floats(tensor: FileTensor, expert: int | None) -> Tensor:
    shape = tensor.shape if expert is None else tensor.shape[1:]
    floats = _floats(str(tensor.dtype), _row_bytes(tensor, expert), shape[-1])
    return floats(torch.arange(math.prod(shape[:-1]))).view(shape)


def _stacked(parts: list[Rows], heights: list[int], order: Tensor) -> Rows:
    """Serves the rows of several tensors as those of one, in another order."""

    def read(rows: Tensor) -> Tensor:
        wanted = order[rows]
        if len(parts) == 1:
            return parts[0](wanted)
        pieces = []
        places = []
        for part, height in zip(parts, heights, strict=True):
            (own,) = torch.where((wanted >= 0) & (wanted < height))
            if len(own):
                pieces.append(part(wanted[own]))
                places.append(own)
            wanted = wanted - height
        return torch.cat(pieces)[torch.cat(places).argsort()]

    return read
