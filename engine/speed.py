"""A node's running estimate of its own speed."""

import math

from engine.ops.plan import Plan, StageKind
from engine.ops.program import Matrix, Program
from kvrelay.v1.node_pb2 import CostModel

_MEMORY_SECONDS = 10  # of compute, over which an observation fades


class Speedometer:
    """Counts the arithmetic in the program, and divides it by the rate that is observed."""

    def __init__(self, program: Program, plan: Plan) -> None:
        per_token = [s for s in plan.stages if s.kind is not StageKind.SAMPLES]
        instructions = [program.instructions[i] for stage in per_token for i in stage.ops]
        weights = [a for i in instructions if i.op == "linear" for a in i.args]
        self._linear = sum(2 * w.outputs * w.inputs for w in weights if isinstance(w, Matrix))
        # Two products for each of the n * n / 2 pairs.
        self._squared = sum(2 * i.reads[0].width for i in instructions if i.op == "attention")
        self._flops = self._seconds = 0.0
        self.cost = CostModel()

    def observe(self, spans: list[tuple[int, int]], seconds: float) -> None:
        """Notes that these [begin, end) of positions, one for each sequence, took `seconds`."""
        flops = sum(self._linear * (b - a) + self._squared * (b * b - a * a) for a, b in spans)
        kept = math.exp(-seconds / _MEMORY_SECONDS)
        self._flops = self._flops * kept + flops
        self._seconds = self._seconds * kept + seconds
        pace = self._seconds / self._flops
        self.cost = CostModel(
            per_token_seconds=self._linear * pace, per_token_squared_seconds=self._squared * pace
        )
