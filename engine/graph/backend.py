"""What the engine needs from anything that runs a program."""

from typing import NamedTuple, Protocol

from torch import Tensor

from engine.graph.batch import Batch
from engine.graph.plan import Plan
from engine.graph.program import Program, Value
from kvrelay.internal.errors import SetupError


class MissingKernelError(SetupError):
    """A back end refuses a program, since it has no kernel for one of its ops."""

    def __init__(self, kernels: str, op: str) -> None:
        super().__init__(f"The {kernels} kernels do not have the op {op}.")


class Capacity(NamedTuple):
    """The most that a workspace takes."""

    rows: int  # in a batch
    tile_rows: int  # run at once, outside attention
    sequences: int
    samples: int


class Workspace(Protocol):
    """The activations of one batch at a time."""

    def load(self, batch: Batch, kv: Tensor) -> None:
        """Sets the batch and the KV cache that the next runs work on."""

    def run(self, ops: range, rows: range, heads: range) -> None:
        """Runs some instructions over some rows. Attention need cover only the KV heads `heads`."""

    def view(self, value: Value) -> Tensor:
        """Returns the whole of a value's buffer, [capacity, width]."""


class Backend(Protocol):
    """A program with its weights loaded."""

    name: str  # of its kernels, as --kernels gives it
    program: Program
    plan: Plan

    def workspace(self, capacity: Capacity) -> Workspace:
        """Allocates the activations for batches up to `capacity`."""


def run_whole(backend: Backend, workspace: Workspace, batch: Batch, kv: Tensor) -> None:
    """Runs all of the program over all of a batch, which fits in one tile."""
    program = backend.program
    workspace.load(batch, kv)
    workspace.run(range(len(program.instructions)), range(len(batch)), range(program.kv_heads))


def warm_up(workspace: Workspace, kv: Tensor) -> None:
    """Lets a workspace that compiles or captures do so before its first batch. Writes no KV."""
    if prepare := getattr(workspace, "warm_up", None):
        prepare(kv)
