"""Builds a program into a native graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.crossovers import NEVER
from engine.backends.cpu.fusion import fuse
from engine.backends.cpu.lora import native_term
from engine.backends.cpu.packed_model import PackedModel, native_weight
from engine.graph.backend import Capacity, MissingKernelError
from engine.graph.batch import Batch
from engine.graph.plan import Plan
from engine.graph.program import Experts, Lora, Matrix, Program, Table, Value, Vector
from engine.weights.formats.format import WeightFormat
from engine.weights.sources.source import read_table, read_vector

_KV_TYPES = {getattr(torch, each.name): each for each in _native.KvType}
# The self-check has batches on both sides of this, and so reaches both methods of each format.
_UNTIMED_CROSSOVER = 32


class NativeBackend:
    """A program as a static graph in C++. A step is one call, without the GIL."""

    def __init__(
        self,
        program: Program,
        weights: PackedModel,
        build: str,
        pool: _native.Pool,
        crossovers: Mapping[WeightFormat, int] | None = None,
    ) -> None:
        self.name = build
        self.program = program
        self.plan = Plan(program)
        self._pool = pool

        def bind(arg: Any) -> Any:
            match arg:
                case Value():
                    return _native.Value(self.plan.buffer_of(arg), arg.column, arg.width)
                case Matrix():
                    format = weights.formats[arg]
                    crossover = (crossovers or {}).get(format, _UNTIMED_CROSSOVER)
                    # The method for many rows rounds its inputs.
                    return native_weight(
                        weights[arg], arg, format, NEVER if arg.exact else crossover
                    )
                case Experts():
                    return [bind(matrix) for matrix in arg.matrices]
                case Lora():
                    return [native_term(weights.source, term, weights.dtype) for term in arg.terms]
                case Vector():
                    return _native.Vector(read_vector(weights.source, arg).numpy())
                case Table():
                    return _native.Vector(read_table(weights.source, arg).flatten().numpy())
                case list():
                    return _native.Vector(np.array(arg, np.float32))
            return arg

        buffers = [
            _native.Buffer(b.width, _native.Extent[b.extent.name]) for b in self.plan.buffers
        ]
        self._graph = _native.Graph(
            build, buffers, program.layers, program.kv_heads, program.head_dim
        )
        for layer, shape in program.cache.shapes.items():
            self._graph.set_shape(layer, *shape)
        self._operands: list[Any] = []  # the graph points into these
        for instruction in fuse(program):
            args = {name: bind(arg) for name, arg in instruction.args.items()}
            self._append(instruction.op, bind(instruction.out), args)
            self._operands += args.values()

    def _append(self, op: str, out: _native.Value | None, args: dict[str, Any]) -> None:
        """Adds an op to the graph, which has a method for each op that is not row-wise."""
        if out and self._graph.has_rowwise(op):
            self._graph.rowwise(op, out, args)
        elif not hasattr(self._graph, op):
            raise MissingKernelError(self.name, op)
        elif out:
            getattr(self._graph, op)(out=out, **args)
        else:
            getattr(self._graph, op)(**args)

    def workspace(self, capacity: Capacity) -> "NativeWorkspace":
        return NativeWorkspace(self, _native.Workspace(self._graph, self._pool, *capacity))


class NativeWorkspace:
    def __init__(self, backend: NativeBackend, native: _native.Workspace) -> None:
        self._backend = backend
        self._native = native
        self._kv: Tensor | None = None

    def load(self, batch: Batch, kv: Tensor) -> None:
        if kv is not self._kv:  # calls into torch are slow, with the caches as cold as a step's
            self._kv_bytes = kv.view(torch.uint8).numpy()
            self._kv_type = _KV_TYPES[kv.dtype]
            self._kv = kv
        states = None if batch.states is None else batch.states.numpy()
        self._native.load(batch, self._kv_bytes, self._kv_type, states)

    def run(self, ops: range, rows: range, heads: range) -> None:
        self._native.run(ops, rows, heads)

    def view(self, value: Value) -> Tensor:
        buffer = self._native.buffer(self._backend.plan.buffer_of(value))
        return torch.from_numpy(buffer)[:, value.column : value.column + value.width]
