"""Draws a token from each row of logits, without sorting.

The draw is the token with the highest logit / temperature + Gumbel noise. If that one lies outside
the nucleus, so does every token with a lower logit, and the draw is repeated above it.
"""

import triton
import triton.language as tl


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _noise(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The reference's. Neither branch loses float32's digits by a subtraction from 1."""
    low, high = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    bits = (_mix(_mix(tokens.to(tl.uint32) + low) ^ high) >> 1).to(tl.int32)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-31
    rest = ((0x7FFFFFFF - bits).to(tl.float32) + 0.5) * 2.0**-31
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))
    return -tl.log(tl.where(u < 0.1, series, -tl.log(rest)))


@triton.jit
def _best_above(
    logits: tl.tensor, width: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor,
    key: tl.tensor,
    NOISY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the best token above the floor: the first of any that tie, or 0 if none is."""
    records, holders = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, width, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = tl.load(logits + tokens, tokens < width, -float("inf"))
        scores = values
        if NOISY:
            scores = (values - peak) / temperature + _noise(tokens, key)
        better = (values > floor) & (scores > records)
        records, holders = tl.where(better, scores, records), tl.where(better, tokens, holders)
    return tl.min(tl.where(records == tl.max(records, 0), holders, width), 0)


@triton.jit
def _mass_above(
    logits: tl.tensor, width: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = tl.load(logits + tokens, tokens < width, -float("inf"))
        mass += tl.where(values > floor, tl.exp((values - peak) / temperature), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def sample(
    sampled: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor, temperatures: tl.tensor,
    top_ps: tl.tensor, keys: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row. `keys` has each noise key's low half, then its high one."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    temperature, top_p, key = tl.load(temperatures + row), tl.load(top_ps + row), keys + 2 * row
    lowest = tl.full([], -float("inf"), tl.float32)
    token = _best_above(logits, width, lowest, 0.0, 1.0, key, False, BLOCK)
    if temperature > 0:
        peak = tl.load(logits + token)
        token = _best_above(logits, width, lowest, peak, temperature, key, True, BLOCK)
        if top_p < 1:
            nucleus = top_p * _mass_above(logits, width, lowest, peak, temperature, BLOCK)
            floor = tl.load(logits + token)
            mass = _mass_above(logits, width, floor, peak, temperature, BLOCK)
            while (floor < peak) & (mass >= nucleus):
                token = _best_above(logits, width, floor, peak, temperature, key, True, BLOCK)
                floor = tl.load(logits + token)
                mass = _mass_above(logits, width, floor, peak, temperature, BLOCK)
    tl.store(sampled + row, token)
