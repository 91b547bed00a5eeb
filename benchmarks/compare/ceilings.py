"""The most tokens per second that this machine's arithmetic and memory allow."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.lib.contenders import Work
from engine.backends.cpu.packing import packed_bytes
from engine.graph.ops import cost_of
from engine.graph.program import Matrix, Program
from engine.models import record_model
from engine.weights.formats.precision import Precision
from kvrelay.internal.checkpoint.checkpoint import Checkpoint


class Ceilings(NamedTuple):
    flops: float  # on vector units, in float32 or bfloat16; tiles and integers can go beyond it
    read_bytes: float

    @classmethod
    def measure(cls) -> "Ceilings":
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_suffix(".cpp"), Path(folder, "ceilings")
            flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
            subprocess.run(["c++", *flags, source, "-o", program], check=True)
            return cls(*map(float, subprocess.check_output(program).split()))

    def tokens_per_second(self, checkpoint: Checkpoint, work: Work) -> float:
        _, program = record_model(checkpoint.config)
        shares = _shares(program)
        head = next(matrix for matrix in shares if matrix.sensitive)
        layers = [matrix for matrix in shares if not matrix.sensitive]
        layer_flops = sum(2 * m.outputs * m.inputs * shares[m] for m in layers)
        pair_flops = sum(cost_of(instruction).pair_flops for instruction in program.instructions)
        if not work.streams:
            return self.flops / (layer_flops + pair_flops * work.context / 2)

        context = work.context + work.new_tokens / 2
        precision = Precision("bfloat16", None if work.weights == "16-bit" else work.weights)
        # A matrix is read if any stream uses it, and streams choose their experts at random.
        weight_bytes = sum(
            packed_bytes(m, precision.format_of(m)) * (1 - (1 - shares[m]) ** work.streams)
            for m in (*layers, head)
        )
        kv_bytes = work.streams * context * 4 * program.layers * program.kv_heads * program.head_dim
        flops = work.streams * (layer_flops + 2 * head.outputs * head.inputs + pair_flops * context)
        return work.streams / max((weight_bytes + kv_bytes) / self.read_bytes, flops / self.flops)


def _shares(program: Program) -> dict[Matrix, float]:
    """For each matrix, the share of tokens that use it."""
    shares: dict[Matrix, float] = {}
    for instruction in program.instructions:
        shares |= dict.fromkeys(instruction.matrices, cost_of(instruction).used_share)
    return shares
