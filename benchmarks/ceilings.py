"""The most tokens per second that this machine's arithmetic and memory allow."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import Work
from engine.models import record_model
from engine.ops.cpu.packing import packed_bytes
from engine.weights.precision import Precision
from kvrelay.internal.checkpoint import Checkpoint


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
        c, program = record_model(checkpoint.config)
        layers = [matrix for matrix in program.matrices if not matrix.sensitive]
        head = next(matrix for matrix in program.matrices if matrix.sensitive)
        layer_flops = sum(2 * matrix.outputs * matrix.inputs for matrix in layers)
        pair_flops = 4 * c.layers * c.heads * c.head_dim
        if not work.streams:
            return self.flops / (layer_flops + pair_flops * work.context / 2)

        context = work.context + work.new_tokens / 2
        precision = Precision("bfloat16", None if work.weights == "16-bit" else work.weights)
        weight_bytes = sum(packed_bytes(m, precision.format_of(m)) for m in (*layers, head))
        kv_bytes = work.streams * context * 4 * c.layers * c.kv_heads * c.head_dim
        flops = work.streams * (layer_flops + 2 * head.outputs * head.inputs + pair_flops * context)
        return work.streams / max((weight_bytes + kv_bytes) / self.read_bytes, flops / self.flops)
