"""A workspace's buffers on the card."""

import torch
from torch import Tensor

from engine.backends.gpu.inputs import Shape
from engine.graph.backend import Capacity
from engine.graph.plan import Extent, Plan
from engine.graph.program import Program, Value

_WRITE_ANY_TYPE = ("rms_norm", "silu_mul", "gelu_mul", "attention")
_MULTIPLY = ("linear", "experts")


class Activations:
    """A float32 buffer for each of a plan's.

    A value that is only multiplied by matrices would be rounded to `dtype` first. So it is written
    in that type, into the start of its buffer.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan,
        capacity: Capacity,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._plan = plan
        self._dtype = dtype
        self._narrow = _only_multiplied(program)
        self._sampled = [buffer.extent is Extent.SAMPLES for buffer in plan.buffers]
        self._buffers = [
            torch.zeros(capacity.samples if sampled else capacity.rows, buffer.width, device=device)
            for buffer, sampled in zip(plan.buffers, self._sampled, strict=True)
        ]

    def whole(self, value: Value) -> Tensor:
        buffer = self._buffers[self._plan.buffer_of(value)]
        if value.id in self._narrow:
            buffer = buffer.view(-1).view(self._dtype)[: buffer.numel()].view(buffer.shape)
        return buffer[:, value.column : value.column + value.width]

    def within(self, value: Value, shape: Shape) -> Tensor:
        """Returns the rows of a value that a batch of `shape` uses."""
        sampled = self._sampled[self._plan.buffer_of(value)]
        return self.whole(value)[: shape.samples if sampled else shape.rows]


def _only_multiplied(program: Program) -> set[int]:
    """Returns the ids of the values that can be written in the type of products."""
    ids = {each.out.id for each in program.instructions if each.out and each.op in _WRITE_ANY_TYPE}
    for each in program.instructions:
        for name, arg in each.args.items():
            is_multiplied = each.op in _MULTIPLY and name == "x"
            if isinstance(arg, Value) and not is_multiplied:
                ids.discard(arg.id)
    return ids - {program.output.id}
