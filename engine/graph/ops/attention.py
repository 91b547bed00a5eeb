"""A decoder's attention: rotary positions, and the ops that write and read the KV cache."""

from functools import partial

from engine.graph.ops.samples import sample_vector
from engine.graph.ops.spec import CacheAccess, HeadShape, OpCost, OpSpec, Sharding
from engine.graph.program import Instruction, Value
from engine.graph.recorder import Ops


def attention_cost(instruction: Instruction) -> OpCost:
    """Each pair takes two products: the query by the key, and the score by the value."""
    width = instruction.args["queries"].width
    window = instruction.args["window"]
    if "chunked" in instruction.args:
        window = -(-window // 2)  # which is what a query sees on average
    return OpCost(pair_flops=4 * width, window=window)


def _cross_attention_cost(instruction: Instruction) -> OpCost:
    args = instruction.args
    return OpCost(pair_flops=4 * args["queries"].width, window=args["keys"])


def _sample_rope_angles(ops: Ops, heads: HeadShape) -> Value:
    return ops.rope_angles([0.8**i for i in range(heads.dim // 2)], magnitude=1.3)


def _sample_rope(ops: Ops, heads: HeadShape) -> Value:
    return ops.rope(ops.input(heads.kv_width), _sample_rope_angles(ops, heads))


def _sample_interleaved_rope(ops: Ops, heads: HeadShape) -> Value:
    """It also leaves half of each head unturned."""
    angles = ops.rope_angles([0.8**i for i in range(max(1, heads.dim // 4))])
    return ops.rope(ops.input(heads.kv_width), angles, interleaved=True)


def _sample_attention(
    ops: Ops, heads: HeadShape, window: int = 0, chunked: bool = False, has_sinks: bool = False
) -> Value:
    queries = ops.input(heads.group * heads.kv_width)
    sinks = sample_vector(heads.group * heads.kv_heads) if has_sinks else None
    return ops.attention(queries, 0, heads.dim**-0.5, window, chunked, sinks)


def _sample_both_ways(ops: Ops, heads: HeadShape) -> Value:
    queries = ops.input(heads.group * heads.kv_width)
    return ops.attention(queries, 0, heads.dim**-0.5, window=24, both_ways=ops.input(1))


def _sample_cross_attention(ops: Ops, heads: HeadShape) -> Value:
    """The keys end within a page, after some queries' positions and before others'."""
    return ops.cross_attention(ops.input(heads.group * heads.kv_width), 0, heads.dim**-0.5, 45)


def _sample_store_kv(ops: Ops, heads: HeadShape) -> Value:
    """Attention reads back what was stored."""
    keys, values = ops.input(2 * heads.kv_width).split(heads.kv_width, heads.kv_width)
    ops.store_kv(keys, values, 0)
    return _sample_attention(ops, heads)


OPS: dict[str, OpSpec] = {
    "rope_angles": OpSpec(
        arguments=("frequencies", "magnitude"), samples={"rope_angles": _sample_rope_angles}
    ),
    "rope": OpSpec(
        arguments=("x", "angles", "interleaved", "head_dim"),
        samples={"rope": _sample_rope, "interleaved rope": _sample_interleaved_rope},
        sharding=Sharding.FOLLOWS_HEADS,
    ),
    "store_kv": OpSpec(
        arguments=("keys", "values", "layer"),
        samples={"store_kv": _sample_store_kv},
        cache=CacheAccess.WRITES,
        sharding=Sharding.HEADS,
    ),
    "attention": OpSpec(
        arguments=("queries", "layer", "scale", "window"),
        samples={
            "attention": _sample_attention,
            "windowed attention": partial(_sample_attention, window=24),
            "chunked attention": partial(_sample_attention, window=24, chunked=True),
            "attention with sinks": partial(_sample_attention, window=24, has_sinks=True),
            "attention both ways": _sample_both_ways,
        },
        options=("chunked", "sinks", "both_ways"),
        mixes_rows=True,
        whole=("both_ways",),
        cache=CacheAccess.READS,
        sharding=Sharding.HEADS,
        cost=attention_cost,
    ),
    "cross_attention": OpSpec(
        arguments=("queries", "layer", "scale", "keys"),
        samples={"cross_attention": _sample_cross_attention},
        mixes_rows=True,
        cpu_only=True,
        cache=CacheAccess.READS,
        cost=_cross_attention_cost,
    ),
}
