"""The op table: what the engine knows of each op, apart from how to compute it.

The plan, the speed model, the ranks' split and the self-check read it. To add a row-wise op, give
it a method in recorder.py, an entry in a module here, a function in
engine/backends/reference/ops.py and a kernel in engine/backends/cpu/csrc/kernels/rowwise.h.
"""

from dataclasses import replace

from engine.graph.ops import attention, encoder, linear, recurrent, rowwise, sampling
from engine.graph.ops.spec import CacheAccess, HeadShape, OpCost, OpSpec, Sharding
from engine.graph.program import Instruction

__all__ = ["OPS", "CacheAccess", "HeadShape", "OpCost", "OpSpec", "Sharding", "cost_of", "spec_of"]

OPS: dict[str, OpSpec] = {
    **rowwise.OPS,
    **linear.OPS,
    **attention.OPS,
    **recurrent.OPS,
    **sampling.OPS,
    **{name: replace(spec, cpu_only=True) for name, spec in encoder.OPS.items()},
}


def spec_of(instruction: Instruction) -> OpSpec:
    """Looks an instruction's op up. Raises ValueError if the table does not describe it."""
    spec = OPS.get(instruction.op)
    if spec is None or set(instruction.args) - set(spec.options) != set(spec.arguments):
        raise ValueError(f"The op table has no {instruction.op}({', '.join(instruction.args)})")
    return spec


def cost_of(instruction: Instruction) -> OpCost:
    return spec_of(instruction).cost(instruction)
