"""The ops that end a language model."""

from engine.graph.ops.samples import WIDTH
from engine.graph.ops.spec import HeadShape, OpSpec
from engine.graph.program import Value
from engine.graph.recorder import Ops


def _sample_sample(ops: Ops, heads: HeadShape) -> Value:
    logits = ops.sample_rows(ops.input(300))
    ops.sample(logits)
    return logits


OPS: dict[str, OpSpec] = {
    "sample_rows": OpSpec(
        arguments=("x",),
        samples={"sample_rows": lambda ops, _: ops.sample_rows(ops.input(WIDTH))},
        mixes_rows=True,
    ),
    "sample": OpSpec(arguments=("logits",), samples={"sample": _sample_sample}),
}
