"""Routing among experts, all on the card. A pair is a row and one of its CHOSEN experts."""

import triton
import triton.language as tl


@triton.jit
def route(
    out: tl.tensor, out_stride: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row. The numbers are those of real experts even if the logits are NaN."""
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores = tl.load(logits + row * logits_stride + i, i < EXPERTS, -float("inf"))
    odds = tl.exp(scores - tl.max(scores, 0))
    ranks = tl.full([BLOCK], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        free = (ranks == CHOSEN) & (i < EXPERTS)
        best = tl.max(tl.where(free, scores, -float("inf")), 0)
        first = tl.min(tl.where(free & ~(scores < best), i, BLOCK), 0)
        ranks = tl.where(i == first, rank, ranks)
    chosen = ranks < CHOSEN
    counted = odds
    if NORMALIZE:
        counted = tl.where(chosen, odds, 0.0)
    tl.store(out + row * out_stride + ranks, i.to(tl.float32), chosen)
    tl.store(out + row * out_stride + CHOSEN + ranks, odds / tl.sum(counted, 0), chosen)


@triton.jit(do_not_specialize=["rows"])
def enlist(
    members: tl.tensor, counts: tl.tensor, routes: tl.tensor, routes_stride: tl.tensor,
    positions: tl.tensor, rows: tl.tensor,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: expert. Lists its pairs in `members` [expert, rows]. Padding rows go to nobody."""
    expert, count = tl.program_id(0), 0
    for start in range(0, rows * CHOSEN, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        row = pair // CHOSEN
        real = tl.load(positions + row, row < rows, -1) >= 0
        choice = tl.load(routes + row * routes_stride + pair % CHOSEN, real, -1.0)
        own = (choice.to(tl.int32) == expert).to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(own, 0) - 1, pair, own == 1)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


@triton.jit
def mix(
    out: tl.tensor, out_stride: tl.tensor, results: tl.tensor, routes: tl.tensor,
    routes_stride: tl.tensor, positions: tl.tensor, width: tl.tensor,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, columns. The weighted sum of `results` [pair, width], in a fixed order."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    computed = (i < width) & (tl.load(positions + row) >= 0)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(CHOSEN):
        weight = tl.load(routes + row * routes_stride + CHOSEN + rank)
        total += weight * tl.load(results + (row * CHOSEN + rank) * width + i, computed, 0.0)
    tl.store(out + row * out_stride + i, total, i < width)
