"""Every op in plain PyTorch. These define the ops, and every other back end is tested against them.

Activations are float32 [rows, width]. The KV cache is [unit, layer, head, 2, position, dim].
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.reference.attention import attention as attention
from engine.backends.reference.attention import cross_attention as cross_attention
from engine.backends.reference.attention import rope as rope
from engine.backends.reference.attention import rope_angles as rope_angles
from engine.backends.reference.attention import sees as sees
from engine.backends.reference.attention import self_attention as self_attention
from engine.backends.reference.attention import store_kv as store_kv
from engine.backends.reference.context import ForwardContext as ForwardContext
from engine.backends.reference.recurrent import causal_conv as causal_conv
from engine.backends.reference.recurrent import gated_delta_rule as gated_delta_rule
from engine.backends.reference.recurrent import selective_scan as selective_scan
from engine.graph.program import LoraTerm
from engine.graph.recorder import Activation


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


def scale_by(context: ForwardContext, x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies each run of the weight's length by it. That may be a single number."""
    return (torch.unflatten(x, 1, (-1, len(weight))) * weight).flatten(1)


def scale_by_position(
    context: ForwardContext, x: Tensor, growth: float, period: float, shift: float
) -> Tensor:
    """Scales each row up with the logarithm of the whole periods before its position + `shift`."""
    positions = torch.cat([positions for _, positions, _ in context.sequences()])
    periods = (positions + int(shift)) // int(period)
    return x * (1 + growth * periods.float().log1p())[:, None]


def soft_cap(context: ForwardContext, x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


def silu_mul(context: ForwardContext, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def gelu_mul(context: ForwardContext, gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def route(
    context: ForwardContext,
    logits: Tensor,
    count: int,
    normalize: bool,
    scales: Tensor | None = None,
) -> Tensor:
    """Returns each row's `count` likeliest experts, best first, and then their weights.

    Of experts that tie, the lower number comes first. `scales` has a last factor for each expert.
    """
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, :count]
    weights = logits.softmax(-1).gather(-1, chosen)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if scales is not None:
        weights = weights * scales[chosen]
    return torch.cat([chosen.float(), weights], -1)


def sigmoid_route(
    context: ForwardContext,
    logits: Tensor,
    count: int,
    normalize: bool,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
) -> Tensor:
    """As `route`, but each expert's weight is the sigmoid of its own logit.

    `bias` is added to the weights for the choice alone. That is made within the `top_groups` best
    of `groups` runs of experts, and a run is as good as the sum of its best two.
    """
    scores = logits.sigmoid() if bias is None else logits.sigmoid() + bias
    if top_groups < groups:
        runs = torch.unflatten(scores, 1, (groups, -1))
        ranked = runs.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
        is_out = ranked.argsort(-1) >= top_groups
        scores = runs.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    chosen = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
    weights = logits.sigmoid().gather(-1, chosen)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return torch.cat([chosen.float(), weights], -1)


def experts(
    context: ForwardContext,
    x: Tensor,
    routes: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    activation: Activation = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weighs_inputs: bool = False,
) -> Tensor:
    """Sums each row's experts by their weights. The first half of a `gate_up` is the gate.

    A bias has every expert's, end to end. With `weighs_inputs`, a weight multiplies what goes into
    its expert, and not what comes out.
    """
    return mix_experts(
        x,
        routes,
        lambda rows, expert: functional.linear(rows, gate_up[expert]),
        lambda rows, expert: functional.linear(rows, down[expert]),
        activation,
        gate_up_bias,
        down_bias,
        weighs_inputs,
    )


def mix_experts(
    x: Tensor,
    routes: Tensor,
    gate_up: Callable[[Tensor, int], Tensor],
    down: Callable[[Tensor, int], Tensor],
    activation: Activation = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weighs_inputs: bool = False,
) -> Tensor:
    """Computes `experts` from two functions, which multiply rows by an expert's matrices."""

    def biased(rows: Tensor, bias: Tensor | None, expert: int) -> Tensor:
        return rows if bias is None else rows + bias.view(-1, rows.shape[1])[expert]

    chosen, weights = routes.chunk(2, -1)
    out = None
    for expert in torch.unique(chosen.long()).tolist():
        rows, ranks = torch.where(chosen == expert)
        weight = weights[rows, ranks, None]
        inputs = x[rows] * weight if weighs_inputs else x[rows]
        gate, up = biased(gate_up(inputs, expert), gate_up_bias, expert).chunk(2, -1)
        result = biased(down(_activate(activation, gate, up), expert), down_bias, expert)
        out = result.new_zeros(len(x), result.shape[1]) if out is None else out
        out.index_add_(0, rows, result if weighs_inputs else result * weight)
    assert out is not None
    return out


def _activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    match activation:
        case "silu":
            return functional.silu(gate) * up
        case "gelu":
            return functional.gelu(gate, approximate="tanh") * up
        case "clamped_swiglu":
            gate = gate.clamp(max=7)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def sigmoid_mul(context: ForwardContext, gate: Tensor, x: Tensor) -> Tensor:
    """`gate` is as wide as `x`, or has one column for all of it."""
    return gate.sigmoid() * x


def gather_columns(context: ForwardContext, x: Tensor, run: int, order: Sequence[int]) -> Tensor:
    """Cuts each row into runs of `run` columns, and returns those that `order` numbers.

    The number -1 gives a run of zeros.
    """
    runs = functional.pad(torch.unflatten(x, 1, (-1, run)), (0, 0, 0, 1))
    return runs[:, list(order)].flatten(1)


def layer_norm(
    context: ForwardContext, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    """Normalises each run of the weight's length, as rms_norm does, after centring it."""
    runs = torch.unflatten(x, 1, (-1, len(weight)))
    return functional.layer_norm(runs, weight.shape, weight, bias, eps).flatten(1)


def gelu(context: ForwardContext, x: Tensor) -> Tensor:
    """Is the exact form, and not the approximation of gelu_mul."""
    return functional.gelu(x)


def tanh_gelu(context: ForwardContext, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def erf_gelu_mul(context: ForwardContext, gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate) * up


def tanh(context: ForwardContext, x: Tensor) -> Tensor:
    return torch.tanh(x)


def clamp(context: ForwardContext, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Each bound is a single number."""
    return x.clamp(low, high)


def add_rows(context: ForwardContext, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    """Adds to each row the table's row that `indices` names, or else the nearest that it has."""
    rows = table.view(-1, x.shape[1])
    return x + rows[indices[:, 0].clamp(0, len(rows) - 1).long()]


def add_features(
    context: ForwardContext, x: Tensor, features: Tensor, mask: Tensor, replaces: bool
) -> Tensor:
    """Adds a picture's features to the rows whose `mask` is above 0, or puts them in their place.

    The other rows of `features` may hold anything.
    """
    return torch.where(mask > 0, features if replaces else x + features, x)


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
