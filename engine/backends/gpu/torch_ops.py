"""The path without Triton: the reference's ops on the card, but for those that this file replaces.

Several ops wait for the card as they go, so it is slow and cannot be captured.
"""

from typing import Any

import torch
from torch import Tensor

from engine.backends.gpu.context import LaunchContext
from engine.backends.gpu.lora import add_lora
from engine.backends.gpu.weights import LibraryInt4, Weight
from engine.backends.reference import ops as reference
from engine.graph.batch import Batch

_PIECE_WEIGHTS = 1 << 23  # that are unpacked at once
_PIECE_FLOATS = 1 << 24  # of attention's scores, or of the KV that they come from


def run(
    op: str, context: LaunchContext, batch: Batch, /, out: Tensor | None = None, **args: Any
) -> None:
    """Computes an op into `out`. One that this file does not replace runs as the reference's."""
    plain = reference.ForwardContext(batch, context.kv, range(len(batch)), context.kv_shapes)
    if op in _REPLACED:
        result = _REPLACED[op](context, **args)
    elif op == "attention" and "both_ways" not in args:  # which only a prefill node has
        result = attention(plain, **args)
    else:
        result = getattr(reference, op)(plain, **args)
    if out is not None:
        out.copy_(result)


def embed(context: LaunchContext, table: Weight) -> Tensor:
    return table.floats(context.inputs["tokens"][: context.shape.rows])


def linear(
    context: LaunchContext,
    x: Tensor,
    weight: Weight | LibraryInt4,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    if isinstance(weight, LibraryInt4):
        out = context.empty(len(x), weight.scales.shape[1])
        context.device.int4_matmul(out, x.to(context.dtype).contiguous(), *weight)
    else:
        out = _multiply(context, x, weight)
    return sum((term for term in (bias, residual) if term is not None), out)


def experts(
    context: LaunchContext, x: Tensor, routes: Tensor, gate_up: Weight, down: Weight, **options: Any
) -> Tensor:
    return reference.mix_experts(
        x,
        routes,
        lambda rows, expert: _multiply(context, rows, gate_up, expert),
        lambda rows, expert: _multiply(context, rows, down, expert),
        **options,
    )


def attention(
    context: reference.ForwardContext,
    queries: Tensor,
    layer: int,
    scale: float,
    window: int,
    chunked: bool = False,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends to a piece of the past at a time, since all the scores may not fit a card."""
    _, kv_heads, _, page, dim = context.units(layer).shape
    out = torch.empty_like(queries)
    for first, (rows, positions, table) in zip(
        context.batch.firsts, context.sequences(layer), strict=True
    ):
        end = int(first) + len(positions)
        reach = window or end
        # [KV head, row and query head of its group, dim]
        own = torch.unflatten(queries[rows] * scale, 1, (kv_heads, -1, dim)).movedim(1, 0)
        places = positions.repeat_interleave(own.shape[2])[:, None]
        own = own.flatten(1, 2)
        total = torch.zeros_like(own)
        mass = torch.zeros_like(own[..., :1])
        peak = mass - 1e30  # finite, so that a query that has seen nothing yet makes no NaN
        if sinks is not None:
            peak = sinks.view(kv_heads, -1).repeat(1, len(positions))[..., None]
            mass = mass + 1
        size = max(1, _PIECE_FLOATS // (kv_heads * max(len(places), 2 * dim)))
        for start in range(max(0, int(first) + 1 - reach), end, size):
            past = torch.arange(start, min(start + size, end), device=out.device)
            both = context.units(layer)[table[past // page], :, :, past % page].float()
            keys, values = both.permute(2, 1, 0, 3)  # each [KV head, position, dim]
            unseen = ~reference.sees(places, past, reach, chunked)
            scores = (own @ keys.mT).masked_fill_(unseen, -torch.inf)
            higher = torch.maximum(peak, scores.amax(2, keepdim=True))
            odds = scores.sub_(higher).exp_()
            fade = (peak - higher).exp()
            peak = higher
            total = total * fade + odds @ values
            mass = mass * fade + odds.sum(2, keepdim=True)
        mixed = (total / mass).reshape(kv_heads, len(positions), -1)
        out[rows] = mixed.movedim(0, 1).flatten(1)
    return out


def sample(context: LaunchContext, logits: Tensor) -> Tensor:
    temperatures, top_ps = (
        context.inputs[n][: len(logits), None] for n in ("temperatures", "top_ps")
    )
    warm = temperatures > 0
    scores = (logits - logits.amax(1, keepdim=True)) / torch.where(warm, temperatures, 1)
    ranked = scores.sort(descending=True).values
    within = (ranked.softmax(1).cumsum(1)[:, :-1] < top_ps) | (top_ps >= 1)
    floor = ranked.gather(1, within.sum(1, keepdim=True))
    keys = context.inputs["noise_keys"][: 2 * len(logits)].view(-1, 2)
    noisy = torch.where(scores >= floor, scores + _noise(keys, logits.shape[1]), -torch.inf)
    return torch.where(warm, noisy, logits).argmax(1)


def _noise(keys: Tensor, count: int) -> Tensor:
    """Computes the reference's noise, in int64 since torch has little arithmetic for uint32."""
    mask = 0xFFFFFFFF
    low, high = (keys.long() & mask).split(1, 1)
    bits = torch.arange(count, device=keys.device) + low & mask
    for salt in (0, high):
        bits = bits ^ salt
        bits = (bits ^ bits >> 16) * 0x85EBCA6B & mask
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 & mask
        bits = bits ^ bits >> 16
    uniform, rest = (((each >> 1) + 0.5) / 2**31 for each in (bits, mask - bits))
    return -torch.log(-torch.where(uniform < 0.5, torch.log1p(-uniform), torch.log(rest)))


def _multiply(context: LaunchContext, x: Tensor, weight: Weight, expert: int = 0) -> Tensor:
    x = x.to(context.dtype)
    first = expert * weight.outputs
    size = max(1, _PIECE_WEIGHTS // weight.inputs) if weight.bits else weight.outputs
    pieces = []
    for start in range(0, weight.outputs, size):
        floats = weight.floats(slice(first + start, first + min(start + size, weight.outputs)))
        pieces.append(context.empty(len(x), len(floats)))
        context.device.matmul(pieces[-1], x, floats.to(context.dtype))
    return torch.cat(pieces, 1)


_REPLACED: dict[str, Any] = {
    "embed": embed,
    "linear": linear,
    "add_lora": add_lora,
    "experts": experts,
    "sample": sample,
}
