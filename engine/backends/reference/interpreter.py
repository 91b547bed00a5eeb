"""The reference back end: runs a program one reference op at a time, in float32."""

from typing import Any

import torch
from torch import Tensor

from engine.backends.reference import ops as reference
from engine.graph.backend import Capacity
from engine.graph.batch import Batch
from engine.graph.ops import OPS
from engine.graph.plan import Extent, Plan
from engine.graph.program import Experts, Lora, Matrix, Program, Table, Value, Vector
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.held import held_formats, read_rounded
from engine.weights.lora import read_factors
from engine.weights.sources.source import Source, read_table, read_vector


class Interpreter:
    name = "reference"

    def __init__(self, program: Program, source: Source, precision: Precision) -> None:
        self.program = program
        self.plan = Plan(program)
        formats = held_formats(program, source, precision)
        matrices = {matrix: self.hold(source, matrix, format) for matrix, format in formats.items()}

        def bind(arg: Any) -> Any:
            if isinstance(arg, Matrix):
                return matrices[arg]
            if isinstance(arg, Experts):
                return [matrices[matrix] for matrix in arg.matrices]
            if isinstance(arg, Lora):
                dtype = DTYPES[precision.dtype]
                return [(term, *read_factors(source, term, dtype)) for term in arg.terms]
            if isinstance(arg, Vector):
                return read_vector(source, arg)
            if isinstance(arg, Table):
                return read_table(source, arg)
            return torch.tensor(arg) if isinstance(arg, list) else arg

        # For each instruction, its arguments with the weights in place.
        self.arguments = [
            {name: bind(arg) for name, arg in each.args.items()} for each in program.instructions
        ]

    def hold(self, source: Source, matrix: Matrix, format: WeightFormat) -> Any:
        """Reads a matrix into the form that the ops are given."""
        return read_rounded(source, matrix, format)

    def op(self, name: str) -> Any:
        """Returns the function that computes an op."""
        return getattr(reference, name)

    def workspace(self, capacity: Capacity) -> "InterpreterWorkspace":
        return InterpreterWorkspace(self, capacity)


class InterpreterWorkspace:
    def __init__(self, backend: Interpreter, capacity: Capacity) -> None:
        self._backend = backend
        rows = {
            Extent.BATCH: capacity.rows,
            Extent.TILE: capacity.tile_rows,
            Extent.SAMPLES: capacity.samples,
        }
        self._buffers = [torch.empty(rows[b.extent], b.width) for b in backend.plan.buffers]

    def load(self, batch: Batch, kv: Tensor) -> None:
        self._batch = batch
        self._kv = kv

    def run(self, ops: range, rows: range, heads: range) -> None:
        shapes = self._backend.program.cache.shapes
        context = reference.ForwardContext(self._batch, self._kv, rows, shapes)
        for index in ops:
            instruction = self._backend.program.instructions[index]
            spec = OPS[instruction.op]
            if spec.mixes_rows and heads.start > 0:
                continue  # it covered every head when asked for the first
            args = self._backend.arguments[index]
            operands = {
                name: self._rows(arg, rows) if isinstance(arg, Value) else arg
                for name, arg in args.items()
            }
            operands |= {name: self.view(args[name]) for name in spec.whole if name in args}
            result = self._backend.op(instruction.op)(context, **operands)
            if instruction.out:
                self._rows(instruction.out, rows).copy_(result)

    def view(self, value: Value) -> Tensor:
        buffer = self._buffers[self._backend.plan.buffer_of(value)]
        return buffer[:, value.column : value.column + value.width]

    def _rows(self, value: Value, rows: range) -> Tensor:
        match self._backend.plan.extent_of(value):
            case Extent.BATCH:
                return self.view(value)[rows.start : rows.stop]
            case Extent.TILE:
                return self.view(value)[: len(rows)]
            case Extent.SAMPLES:
                return self.view(value)[: len(self._batch.sample_rows)]
