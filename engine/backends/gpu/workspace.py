"""Runs batches on a card: a copy in, a graph or its launches, sampling, a copy out, one wait."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.backends.gpu import torch_ops
from engine.backends.gpu.activations import Activations
from engine.backends.gpu.context import LaunchContext
from engine.backends.gpu.device import Device
from engine.backends.gpu.inputs import Inputs, Shape, Shapes
from engine.graph.backend import Capacity
from engine.graph.batch import NO_TOKEN, Batch
from engine.graph.plan import Plan
from engine.graph.program import Program, Value

_TABLE_PAGES = 8192  # for each sequence, at first. Longer tables cost a new capture of each graph.


class Bound(NamedTuple):
    """A program, and what runs it."""

    program: Program
    plan: Plan
    device: Device
    dtype: torch.dtype
    arguments: list[dict[str, Any]]  # of each instruction, with its weights in place
    launches: list[Callable[..., None] | None]  # of each instruction, or None for plain torch


class GpuWorkspace:
    def __init__(
        self, bound: Bound, capacity: Capacity, on_progress: Callable[[], None], *, graphs: bool
    ) -> None:
        program = bound.program
        device = bound.device
        self._bound = bound
        self._device = device
        self._capacity = capacity
        self._on_progress = on_progress
        # Plain torch ops take neither rows of padding nor narrow activations.
        self._is_all_triton = all(bound.launches)
        held_as = bound.dtype if self._is_all_triton else torch.float32
        self._activations = Activations(program, bound.plan, capacity, device.torch, held_as)
        self._shapes = Shapes(capacity)
        self._most_columns = program.cache.num_columns
        entries = capacity.sequences * _TABLE_PAGES
        self._inputs = Inputs(device, capacity, entries, self._most_columns)
        self._sampled = torch.zeros(capacity.samples, dtype=torch.int32, device=device.torch)
        self._sampled_here = device.pinned(capacity.samples, torch.int32)
        # Of each row of logits before any edit. It is finite only if they all are.
        self._sums = torch.zeros(capacity.samples, device=device.torch)
        self._sums_here = device.pinned(capacity.samples, torch.float32)
        # All but sampling, which stays out of the graphs so that a caller can adjust the logits.
        self._body = range(len(program.instructions) - (program.instructions[-1].op == "sample"))
        tables = (each.args["table"] for each in program.calls("embed"))
        self._vocabulary = min((table.outputs for table in tables), default=2**31)
        self._operands: dict[Shape, list[dict[str, Any]]] = {}  # of each instruction
        self._pool = device.graph_pool() if graphs else None
        self._graphs: dict[Shape, Callable[[], None]] = {}
        self._kv = torch.empty(0)
        self._has_waited = True

    def load(self, batch: Batch, kv: Tensor) -> None:
        self._check(batch, kv)
        self._batch = batch
        self._send(batch, kv)
        exact = Shape(len(batch), len(batch.sample_rows), len(batch) > len(batch.firsts))
        self._shape = self._shapes.of(*exact) if self._is_all_triton else exact

    def run(self, ops: range, rows: range, heads: range) -> None:
        """Queues some ops. It waits for the card only if they include the program's last."""
        program = self._bound.program
        count = len(self._batch.sample_rows)
        if rows != range(len(self._batch)) or heads != range(program.kv_heads):
            raise ValueError("a GPU runs all rows and heads of a batch at once")
        self._has_waited = False
        body = range(ops.start, min(ops.stop, self._body.stop))
        if body == self._body:
            self._run_body()
        else:
            self._launch(body)
        if body and body.stop == self._body.stop < len(program.instructions):
            self._sum_logits(count)
        if ops.stop == len(program.instructions):
            drawn = count if len(body) < len(ops) else 0
            self._sample(drawn)
            self._wait()
            tokens = self._sampled_here.numpy()[:drawn]
            sums = self._sums_here.numpy()[:drawn]
            self._batch.sampled[:drawn] = np.where(np.isfinite(sums), tokens, NO_TOKEN)

    def view(self, value: Value) -> Tensor:
        return self._activations.whole(value)

    def warm_up(self, kv: Tensor) -> None:
        """Compiles and captures for every shape, on rows that are all padding."""
        if not self._is_all_triton:
            return
        self._send(None, kv)
        for shape in self._shapes.all():
            self._shape = shape
            self._run_body()
        if len(self._body) < len(self._bound.program.instructions):
            self._sample(min(self._capacity.samples, 1))
        self._wait()

    def _check(self, batch: Batch, kv: Tensor) -> None:
        """Refuses a bad batch, since a kernel that strays takes the card from the whole process."""
        most = self._capacity
        sizes = (len(batch), len(batch.firsts), len(batch.sample_rows))
        if sizes[0] > most.rows or sizes[1] > most.sequences or sizes[2] > most.samples:
            raise ValueError("the batch exceeds the workspace")
        if batch.tokens.min() < 0 or batch.tokens.max() >= self._vocabulary:
            raise ValueError("a token is outside the vocabulary")
        if batch.tables.min() < 0 or batch.tables.max() >= len(kv):
            raise ValueError("a table names a page outside the cache")
        columns = self._columns_of(kv)
        if batch.table_columns != columns or columns > self._most_columns:
            raise ValueError("the KV cache does not fit the tables")
        ends = batch.firsts + batch.starts[1:] - batch.starts[:-1]
        if batch.firsts.min() < 0 or ends.max() > batch.tables.shape[1] // columns * kv.shape[-2]:
            raise ValueError("a position is outside its table")

    def _columns_of(self, kv: Tensor) -> int:
        """Counts the pages over which the cache spreads a block's layers."""
        return -(-self._bound.program.layers // kv.shape[1])

    def _send(self, batch: Batch | None, kv: Tensor) -> None:
        """Copies a batch to the card, and drops the graphs if their addresses have moved."""
        if not self._has_waited:
            self._wait()
        outgrown = batch is not None and batch.tables.size > self._inputs.table_entries
        if batch is not None and outgrown:
            entries = 2 * batch.tables.size
            self._inputs = Inputs(self._device, self._capacity, entries, self._most_columns)
        moved = outgrown or (kv.data_ptr(), kv.dtype) != (self._kv.data_ptr(), self._kv.dtype)
        if self._graphs and moved:  # they hold the addresses
            self._graphs = {}
            self._pool = self._device.graph_pool()
        self._kv = kv
        self._has_waited = False
        self._inputs.send(batch, kv.shape[-2])

    def _run_body(self) -> None:
        """Runs all but sampling. With graphs, a shape's first run also captures its graph."""
        if replay := self._graphs.get(self._shape):
            replay()
            return
        self._launch(self._body)  # which compiles, as nothing may while it is captured
        if self._pool is not None:
            graph = self._device.capture(lambda: self._launch(self._body), self._pool)
            self._graphs[self._shape] = graph

    def _launch(self, ops: range) -> None:
        instructions = self._bound.program.instructions
        context = self._context()
        for index in ops:
            instruction = instructions[index]
            operands = self._operands_of(index)
            if instruction.out and not len(operands["out"]):
                continue  # nothing is sampled
            if launch := self._bound.launches[index]:
                launch(context, **operands)
            else:
                torch_ops.run(instruction.op, context, self._batch, **operands)
            self._on_progress()

    def _operands_of(self, index: int) -> dict[str, Any]:
        """Returns an instruction's arguments, and `out` if it has a result, for the loaded shape.

        They are kept, since making views takes as long as a launch.
        """
        if self._shape not in self._operands:
            if not self._is_all_triton:
                self._operands.clear()  # without padding, shapes are too many
            pairs = zip(self._bound.program.instructions, self._bound.arguments, strict=True)
            self._operands[self._shape] = [self._views(each.out, args) for each, args in pairs]
        return self._operands[self._shape][index]

    def _views(self, out: Value | None, args: dict[str, Any]) -> dict[str, Any]:
        operands = {"out": out, **args} if out else args
        return {
            name: self._activations.within(arg, self._shape) if isinstance(arg, Value) else arg
            for name, arg in operands.items()
        }

    def _logits(self, count: int) -> Tensor:
        logits: Tensor = self._operands_of(-1)["logits"]
        return logits[:count]

    def _sum_logits(self, count: int) -> None:
        torch.sum(self._logits(count), 1, out=self._sums[:count])
        self._sums_here[:count].copy_(self._sums[:count], non_blocking=True)

    def _sample(self, count: int) -> None:
        if not count:
            return
        out = self._sampled[:count]
        logits = self._logits(count)
        if launch := self._bound.launches[-1]:
            launch(self._context(), out=out, logits=logits)
        else:
            torch_ops.run("sample", self._context(), self._batch, out=out, logits=logits)
        self._sampled_here[:count].copy_(out, non_blocking=True)

    def _context(self) -> LaunchContext:
        kv = self._kv
        return LaunchContext(
            self._device,
            self._bound.dtype,
            kv,
            self._inputs,
            self._shape,
            self._columns_of(kv),
            self._bound.program.cache.shapes,
        )

    def _wait(self) -> None:
        self._device.synchronize()
        self._has_waited = True
        self._on_progress()
