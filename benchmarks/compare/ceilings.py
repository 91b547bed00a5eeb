"""The most tokens per second that this machine's arithmetic and memory allow."""

import functools
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.lib.contenders import Work
from engine.graph.ops import cost_of
from engine.graph.program import Instruction, Matrix, Program
from engine.models import record_model
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

# Bits for a weight of the layers and of the output layer, with their scales. They are those of
# GGUF's Q8_0 and Q4_0, so that a change to one of kvrelay's formats cannot move its ceiling.
_BITS = {"16-bit": (16, 16), "int8": (8.5, 8.5), "int4": (4.5, 8.5)}
_BITS |= {"Q8_0": (8.5, 8.5), "Q4_0": (4.5, 6.56), "Q4_K_M": (4.82, 6.56), "IQ4_XS": (4.25, 6.56)}


class Ceilings(NamedTuple):
    """Rates per second, of all cores' vector units. AMX's tiles can go beyond them."""

    flops: float  # in float32 or bfloat16, whichever is faster
    int8_ops: float
    read_bytes: float

    @classmethod
    def measure(cls) -> "Ceilings":
        program = Path(_build_folder().name, "ceilings")
        return cls(*map(float, subprocess.check_output(program).split()))

    def tokens_per_second(
        self, checkpoint: Checkpoint, work: Work, *, int8_kv: bool = False
    ) -> float:
        """Counts linears at the rate of the weights' type, and attention at that of floats."""
        _, program = record_model(checkpoint.config)
        ops = program.instructions if work.streams else _prefill_ops(program)
        shares = _shares(ops)
        head = next(matrix for matrix in program.matrices if matrix.sensitive)
        layers = [matrix for matrix in shares if not matrix.sensitive]
        rate = self.flops if work.weights == "16-bit" else max(self.int8_ops, self.flops)
        layer_seconds = sum(2 * m.outputs * m.inputs * shares[m] for m in layers) / rate
        if not work.streams:
            return 1 / (layer_seconds + _mixing_flops(ops, work.context / 2) / self.flops)

        context = work.context + work.new_tokens / 2
        head_weights = head.outputs * head.inputs
        token_seconds = layer_seconds + 2 * head_weights / rate
        token_seconds += _mixing_flops(ops, context) / self.flops
        # A matrix is read if any stream uses it, and streams choose their experts at random.
        layer_weights = sum(
            m.outputs * m.inputs * (1 - (1 - shares[m]) ** work.streams) for m in layers
        )
        layer_bits, head_bits = _BITS[work.weights]
        weight_bytes = (layer_weights * layer_bits + head_weights * head_bits) / 8
        kv_values = work.streams * _kv_values(program, context)
        read_seconds = (weight_bytes + kv_values * (1 if int8_kv else 2)) / self.read_bytes
        return work.streams / max(read_seconds, work.streams * token_seconds)


@functools.cache
def _build_folder() -> tempfile.TemporaryDirectory[str]:
    """Compiles ceilings.cpp into a folder that lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).with_suffix(".cpp")
    flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    subprocess.run(["c++", *flags, source, "-o", Path(folder.name, "ceilings")], check=True)
    return folder


def _prefill_ops(program: Program) -> Sequence[Instruction]:
    """Leaves out the last layers, if they only read the KV of earlier ones."""
    stored = program.calls("store_kv")
    attentions = program.calls("attention")
    if len(attentions) == len(stored):
        return program.instructions
    return program.instructions[: program.instructions.index(attentions[len(stored)])]


def _mixing_flops(ops: Sequence[Instruction], context: float) -> float:
    """Counts one token's arithmetic in attention and in recurrences."""
    costs = map(cost_of, ops)
    return sum(c.pair_flops * min(c.window or context, context) + c.state_flops for c in costs)


def _kv_values(program: Program, context: float) -> float:
    """Counts the numbers that one token's attention reads."""
    values = 0.0
    for attention in program.calls("attention"):
        shape = program.shape_of(attention.args["layer"])
        values += 2 * shape.heads * shape.dim * min(attention.args["window"] or context, context)
    return values


def _shares(ops: Sequence[Instruction]) -> dict[Matrix, float]:
    """Returns, for each matrix, the share of tokens that use it."""
    shares: dict[Matrix, float] = {}
    for instruction in ops:
        shares |= dict.fromkeys(instruction.matrices, cost_of(instruction).used_share)
    return shares
