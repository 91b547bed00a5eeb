"""The recurrent ops in plain PyTorch, one token at a time.

States go on the wire and to disk, so their layouts are the same on every back end:

    a convolution's   [taps - 1, channel], its last inputs, oldest first
    a recurrence's    [head, panel, key channel, 16]: each head's matrix, in panels of 16 columns
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.reference.context import ForwardContext
from engine.graph.recorder import PANEL_COLUMNS


def causal_conv(
    context: ForwardContext, x: Tensor, weight: Tensor, bias: Tensor | None, state: int
) -> Tensor:
    """Convolves each channel with its own few taps, and applies SiLU."""
    channels = x.shape[1]
    taps = weight.view(-1, channels)
    out = torch.zeros_like(x)
    for rows, before, after in context.state_runs(state, (len(taps) - 1) * channels):
        inputs = torch.cat([before.view(-1, channels), x[rows]])
        out[rows] = (inputs.unfold(0, len(taps), 1) * taps.T).sum(-1)
        after.copy_(inputs[1 - len(taps) :].flatten())
    return functional.silu(out if bias is None else out + bias)


def gated_delta_rule(
    context: ForwardContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    dt: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    key_heads: int,
    tiled: bool,
    state: int,
) -> Tensor:
    """Gated DeltaNet's recurrence, over keys and queries that it scales to unit length.

    Several heads may share a key head. They are neighbours, or if `tiled`, `key_heads` apart.
    """
    heads = len(a_log)
    queries = _unit_length(_by_head(queries, key_heads, heads, tiled))
    tokens = _Tokens(
        queries=queries * queries.shape[-1] ** -0.5,
        keys=_unit_length(_by_head(keys, key_heads, heads, tiled)),
        values=torch.unflatten(values, 1, (heads, -1)),
        decays=torch.exp(-a_log.exp() * functional.softplus(dt + dt_bias)),
        strengths=beta.sigmoid(),
    )
    return _scan(context, tokens, state, delta_rule=True).flatten(1)


def selective_scan(
    context: ForwardContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    key_heads: int,
    state: int,
) -> Tensor:
    """Mamba 2's recurrence. In its paper, queries, keys, values and skip are C, B, x and D."""
    heads = len(a_log)
    steps = functional.softplus(dt + dt_bias)
    tokens = _Tokens(
        queries=_by_head(queries, key_heads, heads),
        keys=_by_head(keys, key_heads, heads),
        values=torch.unflatten(values, 1, (heads, -1)),
        decays=torch.exp(-a_log.exp() * steps),
        strengths=steps,
    )
    out = _scan(context, tokens, state, delta_rule=False)
    return (out + skip[:, None] * tokens.values).flatten(1)


class _Tokens(NamedTuple):
    queries: Tensor  # [row, head, key channel]
    keys: Tensor  # [row, head, key channel]
    values: Tensor  # [row, head, value channel]
    decays: Tensor  # [row, head], the share of the state that is kept
    strengths: Tensor  # [row, head], with which the value is written


def _scan(context: ForwardContext, tokens: _Tokens, state: int, delta_rule: bool) -> Tensor:
    """Each token fades a head's matrix, writes its value under its key, and reads by its query.

    The delta rule writes only the difference from what the key already recalls.
    """
    _, heads, key_dim = tokens.keys.shape
    value_dim = tokens.values.shape[2]
    out = torch.zeros_like(tokens.values)
    for rows, before, after in context.state_runs(state, heads * key_dim * value_dim):
        matrices = before.view(heads, -1, key_dim, PANEL_COLUMNS).transpose(1, 2).flatten(2)
        for row in range(rows.start, rows.stop):
            key = tokens.keys[row, :, None]
            update = tokens.values[row, :, None]
            matrices = matrices * tokens.decays[row, :, None, None]
            if delta_rule:
                update = update - key @ matrices
            matrices = matrices + key.mT * update * tokens.strengths[row, :, None, None]
            out[row] = (tokens.queries[row, :, None] @ matrices)[:, 0]
        after.copy_(torch.unflatten(matrices, 2, (-1, PANEL_COLUMNS)).transpose(1, 2).flatten())
    return out


def _by_head(x: Tensor, key_heads: int, heads: int, tiled: bool = False) -> Tensor:
    """Gives each head its own copy of its key head's channels."""
    x = torch.unflatten(x, 1, (key_heads, -1))
    copies = heads // key_heads
    return x.repeat(1, copies, 1) if tiled else x.repeat_interleave(copies, 1)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
