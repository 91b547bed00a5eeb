"""Every op in plain PyTorch. These define the ops, and every other back end is tested against them.

Activations are float32 [rows, width]. The KV cache is [unit, layer, head, 2, position, dim].
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.batch import Batch
from engine.graph.program import LoraTerm
from engine.kv import int8_rows


@dataclass(frozen=True)
class ForwardContext:
    """What is being run. Row 0 of every operand is `rows.start` of the batch."""

    batch: Batch
    kv: Tensor
    rows: range

    @property
    def has_int8_kv(self) -> bool:
        return self.kv.dtype == torch.int8

    @property
    def head_dim(self) -> int:
        return self.kv.shape[-1] - (int8_rows.SCALE_BYTES if self.has_int8_kv else 0)

    def units(self, layer: int) -> Tensor:
        """Returns the view [unit, head, 2, position, dim] that the layer's tables index."""
        return self.kv[:, layer % self.kv.shape[1]]

    def sequences(self, layer: int = 0) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each sequence's rows of the operands, their positions, and the layer's table."""
        tables = self.batch.tables[:, layer // self.kv.shape[1] :: self.batch.table_columns]
        starts = self.batch.starts.tolist()
        device = self.kv.device
        for s, first in enumerate(self.batch.firsts.tolist()):
            begin, end = max(starts[s], self.rows.start), min(starts[s + 1], self.rows.stop)
            if begin < end:
                yield (
                    slice(begin - self.rows.start, end - self.rows.start),
                    torch.arange(begin, end, device=device) + first - starts[s],
                    torch.tensor(tables[s], device=device),
                )


def embed(context: ForwardContext, table: Tensor) -> Tensor:
    return table[context.batch.tokens[context.rows].tolist()]


def rms_norm(context: ForwardContext, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises each run of the weight's length: a whole row, or each head."""
    runs = torch.unflatten(x, 1, (-1, len(weight)))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)


def linear(
    context: ForwardContext, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    out = functional.linear(x, weight, bias)
    return out if residual is None else out + residual


def add_lora(
    context: ForwardContext, y: Tensor, x: Tensor, lora: Sequence[tuple[LoraTerm, Tensor, Tensor]]
) -> None:
    """Adds each term, given with its A and its scaled B, to the rows of y that have its adapter."""
    adapters = torch.from_numpy(context.batch.adapters[context.rows.start : context.rows.stop])
    for term, a, b in lora:
        rows = adapters == term.adapter
        y[rows, term.column : term.column + term.outputs] += x[rows] @ a.float().T @ b.float().T


def scale_add(context: ForwardContext, x: Tensor, factor: float, residual: Tensor | None) -> Tensor:
    return x * factor if residual is None else x * factor + residual


def silu_mul(context: ForwardContext, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def gelu_mul(context: ForwardContext, gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def route(context: ForwardContext, logits: Tensor, count: int, normalize: bool) -> Tensor:
    """Returns each row's `count` likeliest experts, best first, and then their weights.

    Of experts that tie, the lower number comes first.
    """
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, :count]
    weights = logits.softmax(-1).gather(-1, chosen)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return torch.cat([chosen.float(), weights], -1)


def experts(
    context: ForwardContext,
    x: Tensor,
    routes: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
) -> Tensor:
    """Sums each row's experts by their weights. The first half of a `gate_up` is the gate."""
    chosen, weights = routes.chunk(2, -1)
    out = x.new_zeros(len(x), len(down[0]))
    for expert in torch.unique(chosen.long()).tolist():
        rows, ranks = torch.where(chosen == expert)
        hidden = silu_mul(context, *functional.linear(x[rows], gate_up[expert]).chunk(2, -1))
        out.index_add_(
            0, rows, functional.linear(hidden, down[expert]) * weights[rows, ranks, None]
        )
    return out


def rope_angles(context: ForwardContext, frequencies: Tensor, magnitude: float) -> Tensor:
    """Returns each position's cosines, then its sines, all times `magnitude`."""
    angles = (
        torch.cat([positions for _, positions, _ in context.sequences()])[:, None] * frequencies
    )
    return torch.cat([angles.cos(), angles.sin()], -1) * magnitude


def rope(context: ForwardContext, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Turns the first n channels of each head, where n is the width of `angles`.

    Angle i turns channels i and i + n / 2, or if `interleaved`, 2i and 2i + 1.
    """
    n = angles.shape[1]
    cos, sin = angles[:, None].chunk(2, -1)
    heads = torch.unflatten(x, 1, (-1, context.head_dim))
    a, b = (slice(0, n, 2), slice(1, n, 2)) if interleaved else (slice(n // 2), slice(n // 2, n))
    out = heads.clone()
    out[..., a] = heads[..., a] * cos - heads[..., b] * sin
    out[..., b] = heads[..., b] * cos + heads[..., a] * sin
    return out.flatten(1)


def store_kv(context: ForwardContext, keys: Tensor, values: Tensor, layer: int) -> None:
    _, _, heads, _, unit, _ = context.kv.shape
    both = torch.stack([x.reshape(-1, heads, context.head_dim) for x in (keys, values)], 2)
    if context.has_int8_kv:
        both = int8_rows.quantize(both.movedim(0, 2)).movedim(2, 0)
    else:
        largest = torch.finfo(context.kv.dtype).max
        both = both.clamp(-largest, largest).to(context.kv.dtype)
    for rows, positions, table in context.sequences(layer):
        context.units(layer)[table[positions // unit], :, :, positions % unit] = both[rows]


def attention(
    context: ForwardContext, queries: Tensor, layer: int, scale: float, window: int
) -> Tensor:
    """Each query attends to its own position and those before it, which are in the cache.

    With a `window`, to that many positions at most, its own included.
    """
    unit = context.kv.shape[-2]
    out = torch.empty_like(queries)
    for rows, positions, table in context.sequences(layer):
        end = int(positions[-1]) + 1
        reach = window or end
        past = torch.arange(max(0, int(positions[0]) + 1 - reach), end, device=out.device)
        both = context.units(layer)[table[past // unit], :, :, past % unit].movedim(0, 2)
        both = int8_rows.dequantize(both) if context.has_int8_kv else both.float()
        keys, values = both[None].unbind(2)  # each [1, head, position, dim]
        heads = queries[rows].reshape(1, len(positions), -1, context.head_dim).transpose(1, 2)
        # An explicit mask, because is_causal is wrong after a cached prefix.
        seen = (past <= positions[:, None]) & (past > positions[:, None] - reach)
        mixed = functional.scaled_dot_product_attention(
            heads, keys, values, seen, scale=scale, enable_gqa=True
        )
        out[rows] = mixed[0].transpose(0, 1).flatten(1)
    return out


def layer_norm(
    context: ForwardContext, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    """Normalises each run of the weight's length, as rms_norm does, after centring it."""
    runs = torch.unflatten(x, 1, (-1, len(weight)))
    return functional.layer_norm(runs, weight.shape, weight, bias, eps).flatten(1)


def gelu(context: ForwardContext, x: Tensor) -> Tensor:
    """Is the exact form, and not the approximation of gelu_mul."""
    return functional.gelu(x)


def erf_gelu_mul(context: ForwardContext, gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate) * up


def tanh(context: ForwardContext, x: Tensor) -> Tensor:
    return torch.tanh(x)


def add_rows(context: ForwardContext, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    """Adds to each row the table's row that `indices` names, or else the nearest that it has."""
    return x + table[indices[:, 0].clamp(0, len(table) - 1).long()]


def self_attention(
    context: ForwardContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int,
    causal: bool,
    bias: Tensor | None,
) -> Tensor:
    """Each query attends to the rows of its own sequence, with no cache.

    With a `window`, only to those less than that far from it. `bias` is [distance, head], and is
    added to the scores. Its middle row is for a query's own key, and later rows for earlier keys.
    A distance beyond either end gets that end's row.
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


def mean_rows(context: ForwardContext, x: Tensor) -> Tensor:
    """Returns, for each sampled row, the mean of all the rows of its sequence."""
    starts = context.batch.starts
    sequences = starts.searchsorted(context.batch.sample_rows, "right") - 1
    return torch.stack([x[starts[s] : starts[s + 1]].mean(0) for s in sequences])


def sample_rows(context: ForwardContext, x: Tensor) -> Tensor:
    return x[context.batch.sample_rows.tolist()]


def sample(context: ForwardContext, logits: Tensor) -> None:
    """Takes the nucleus's highest logit / temperature + Gumbel noise, which is an exact draw.

    Unlike a draw from the cumulative sum, rounding changes it only between two near-equal scores.
    """
    batch = context.batch
    for i, scores in enumerate(logits.cpu().double()):
        if batch.temperatures[i] > 0:
            scores = scores / float(batch.temperatures[i])
            ranked = scores.sort(descending=True).values
            kept = int((ranked.softmax(0).cumsum(0)[:-1] < float(batch.top_ps[i])).sum())
            noise = _gumbel_noise(int(batch.noise_keys[i]), len(scores))
            scores = torch.where(scores >= ranked[kept], scores + noise, -torch.inf)
        batch.sampled[i] = int(scores.argmax())


def _gumbel_noise(key: int, count: int) -> Tensor:
    """Makes noise from a hash of the key and the token id, so it is the same on every device."""
    bits = np.arange(count, dtype=np.uint32) + np.uint32(key & 0xFFFFFFFF)
    for salt in (0, key >> 32):  # two rounds of MurmurHash3's finaliser
        bits ^= np.uint32(salt)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    uniform = ((bits >> 1) + 0.5) / 2**31
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))
