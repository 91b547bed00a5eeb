"""The reference's rotary positions and attention, over the KV cache and without one."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.reference.context import ForwardContext
from engine.kv import int8_rows


def rope_angles(context: ForwardContext, frequencies: Tensor, magnitude: float) -> Tensor:
    """Returns each position's cosines, then its sines, all times `magnitude`.

    A position is first moved by its sequence's `rope_shift`.
    """
    positions = torch.cat([positions for _, positions, _ in context.sequences()])
    shifts = context.batch.rope_shifts.repeat(np.diff(context.batch.starts))[context.rows]
    angles = (positions + torch.tensor(shifts, device=positions.device))[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * magnitude


def rope(
    context: ForwardContext, x: Tensor, angles: Tensor, interleaved: bool, head_dim: int
) -> Tensor:
    """Turns the first n channels of each head, where n is the width of `angles`.

    Angle i turns channels i and i + n / 2, or if `interleaved`, 2i and 2i + 1.
    """
    n = angles.shape[1]
    cos, sin = angles[:, None].chunk(2, -1)
    heads = torch.unflatten(x, 1, (-1, head_dim))
    a, b = (slice(0, n, 2), slice(1, n, 2)) if interleaved else (slice(n // 2), slice(n // 2, n))
    out = heads.clone()
    out[..., a] = heads[..., a] * cos - heads[..., b] * sin
    out[..., b] = heads[..., b] * cos + heads[..., a] * sin
    return out.flatten(1)


def store_kv(context: ForwardContext, keys: Tensor, values: Tensor, layer: int) -> None:
    _, heads, _, unit, _ = context.units(layer).shape
    both = torch.stack([x.reshape(len(x), heads, -1) for x in (keys, values)], 2)
    if context.has_int8_kv:
        both = int8_rows.quantize(both.movedim(0, 2)).movedim(2, 0)
    else:
        largest = torch.finfo(context.kv.dtype).max
        both = both.clamp(-largest, largest).to(context.kv.dtype)
    for rows, positions, table in context.sequences(layer):
        context.units(layer)[table[positions // unit], :, :, positions % unit] = both[rows]


def attention(
    context: ForwardContext,
    queries: Tensor,
    layer: int,
    scale: float,
    window: int,
    chunked: bool = False,
    sinks: Tensor | None = None,
    both_ways: Tensor | None = None,
) -> Tensor:
    """Each query attends to its own position and those before it, which are in the cache.

    With a `window`, to that many positions at most, its own included. If it is `chunked`, the
    window does not slide: the next one begins where it ends. `sinks` has a score for each head,
    which takes its share of the softmax and has no value.

    `both_ways` is positive in some of the batch's rows. A run of those in one sequence, such as a
    picture's, also attends to all of itself that lies ahead.
    """
    out = torch.empty_like(queries)
    ahead = None if both_ways is None else _rows_ahead(context, both_ways)
    for rows, positions, table in context.sequences(layer):
        newest = positions if ahead is None else positions + ahead[rows]
        end = int(newest[-1]) + 1
        reach = window or end
        past = torch.arange(max(0, int(positions[0]) + 1 - reach), end, device=out.device)
        keys, values = context.read_kv(layer, table, past)
        heads = queries[rows].reshape(1, len(positions), -1, context.dim_of(layer)).transpose(1, 2)
        # An explicit mask, because is_causal is wrong after a cached prefix.
        seen = sees(positions[:, None], past, reach, chunked)
        seen |= (positions[:, None] < past) & (past <= newest[:, None])
        if sinks is not None:  # one more key and value, both zero, and the mask adds its score
            keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            mask = torch.where(seen, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            seen = torch.cat([mask, sinks[:, None, None].expand(-1, len(positions), 1)], -1)
        mixed = functional.scaled_dot_product_attention(
            heads, keys, values, seen, scale=scale, enable_gqa=True
        )
        out[rows] = mixed[0].transpose(0, 1).flatten(1)
    return out


def _rows_ahead(context: ForwardContext, both_ways: Tensor) -> Tensor:
    """Counts, for each row that is being run, the later rows of its run of marked ones."""
    marked = (both_ways[:, 0] > 0).tolist()
    ahead = [0] * len(context.batch)
    for start, stop in itertools.pairwise(context.batch.starts.tolist()):
        for row in reversed(range(start, stop - 1)):
            if marked[row] and marked[row + 1]:
                ahead[row] = ahead[row + 1] + 1
    return torch.tensor(ahead[context.rows.start : context.rows.stop], device=both_ways.device)


def cross_attention(
    context: ForwardContext, queries: Tensor, layer: int, scale: float, keys: int
) -> Tensor:
    """Each query attends to the layer's first `keys` positions, whatever its own position is."""
    out = torch.empty_like(queries)
    for rows, positions, table in context.sequences(layer):
        heads = queries[rows].reshape(1, len(positions), -1, context.dim_of(layer)).transpose(1, 2)
        both = context.read_kv(layer, table, torch.arange(keys))
        mixed = functional.scaled_dot_product_attention(heads, *both, scale=scale, enable_gqa=True)
        out[rows] = mixed[0].transpose(0, 1).flatten(1)
    return out


def sees(query: Tensor, key: Tensor, window: int, chunked: bool) -> Tensor:
    """Whether a query attends to a key. Both are positions."""
    oldest = query // window * window if chunked else query + 1 - window
    return (oldest <= key) & (key <= query)


def self_attention(
    context: ForwardContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int,
    causal: bool,
    bias: Tensor | None,
    key_counts: Tensor | None = None,
) -> Tensor:
    """Each query attends to the rows of its own sequence, with no cache.

    With a `window`, only to those less than that far from it. `bias` is [distance, head], and is
    added to the scores. Its middle row is for a query's own key, and later rows for earlier keys.
    A distance beyond either end gets that end's row.

    In a sequence's first row, `key_counts` says how many of its rows are keys. The rows after those
    attend, and are not attended to.
    """

    def as_heads(x: Tensor) -> Tensor:
        return x.reshape(1, len(x), -1, context.head_dim).transpose(1, 2)

    out = torch.empty_like(queries)
    first = context.rows.start
    for start, stop in itertools.pairwise(context.batch.starts.tolist()):
        begin, end = max(start, first), min(stop, context.rows.stop)
        if begin >= end:
            continue
        distances = torch.arange(begin, end)[:, None] - torch.arange(start, stop)
        hidden = (distances.abs() >= (window or stop)) | ((distances < 0) & causal)
        if key_counts is not None:
            hidden[:, max(1, int(key_counts[start])) :] = True
        added = torch.zeros(distances.shape).masked_fill(hidden, -torch.inf)
        if bias is not None:
            added = added + bias.T[:, (distances + len(bias) // 2).clamp(0, len(bias) - 1)]
        rows = slice(begin - first, end - first)
        heads = [as_heads(x) for x in (queries[rows], keys[start:stop], values[start:stop])]
        mixed = functional.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], added, scale=scale, enable_gqa=True
        )
        out[rows] = mixed[0].transpose(0, 1).flatten(1)
    return out
