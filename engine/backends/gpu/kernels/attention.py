"""Attention over the paged cache. `kv` is one layer of it: [page, head, 2, position, dim].

`pages` and `tables` have COLUMNS entries for each row or block, and point at the layer's column.
"""

import triton
import triton.language as tl

# Below any score, and finite, so that a query that has seen nothing yet makes no NaN.
_FLOOR = tl.constexpr(-1e30)


@triton.jit
def store_kv(
    kv: tl.tensor, page_stride: tl.tensor, keys: tl.tensor, keys_stride: tl.tensor,
    values: tl.tensor, values_stride: tl.tensor, positions: tl.tensor, pages: tl.tensor,
    width: tl.tensor,
    LARGEST: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, columns. Padding rows have a negative position."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, page = tl.load(positions + row), tl.load(pages + row * COLUMNS).to(tl.int64)
    inside = (i < width) & (position >= 0)
    to = kv + page * page_stride + (i // DIM * 2 * PAGE + position % PAGE) * DIM + i % DIM
    key = tl.load(keys + row * keys_stride + i, inside, 0.0)
    value = tl.load(values + row * values_stride + i, inside, 0.0)
    tl.store(to, tl.clamp(key, -LARGEST, LARGEST).to(kv.dtype.element_ty), inside)
    tl.store(to + PAGE * DIM, tl.clamp(value, -LARGEST, LARGEST).to(kv.dtype.element_ty), inside)


@triton.jit
def attend(
    sums: tl.tensor, peaks: tl.tensor, masses: tl.tensor, queries: tl.tensor,
    queries_stride: tl.tensor, kv: tl.tensor, page_stride: tl.tensor, tiles: tl.tensor,
    tables: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, DTYPE: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tile, KV head and part of its GROUP of query heads, split of the past.

    A tile is up to TOKENS rows of one sequence: (row, count, position, start of its table). Their
    queries of HEADS heads make one matrix, so those heads read their keys and values once.
    Each split leaves its share of the softmax for `merge`, at [row, query head, split].
    `scale` includes log2(e).
    """
    tile = tiles + 4 * tl.program_id(0)
    row, count, first = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = tables + tl.load(tile + 3)
    if count == 0:
        return
    kv_head, split, splits = tl.program_id(1) % KV_HEADS, tl.program_id(2), tl.num_programs(2)
    m, d = tl.arange(0, TOKENS * HEADS), tl.arange(0, BLOCK_DIM)
    token, member = m // HEADS, tl.program_id(1) // KV_HEADS * HEADS + m % HEADS
    real, channels = (token < count) & (member < GROUP), (d < DIM)[None, :]
    rows, head = (row + token).to(tl.int64), kv_head * GROUP + member
    own = queries + (rows * queries_stride + head * DIM)[:, None] + d[None, :]
    q = tl.load(own, real[:, None] & channels, 0.0).to(DTYPE)

    oldest, end = 0, first + count
    if WINDOW:
        oldest = tl.maximum(first + 1 - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(end - oldest, splits), BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * share
    end = tl.minimum(end, begin + share)

    peak = tl.full([TOKENS * HEADS], _FLOOR, tl.float32)
    mass = tl.zeros([TOKENS * HEADS], tl.float32)
    total = tl.zeros([TOKENS * HEADS, BLOCK_DIM], tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        past = start + tl.arange(0, BLOCK_KEYS)
        page = tl.load(table + past // PAGE * COLUMNS, past < end, 0).to(tl.int64)
        at = (page * page_stride + (kv_head * 2 * PAGE + past % PAGE) * DIM)[:, None] + d[None, :]
        written = (past < end)[:, None] & channels  # the rest of a page may hold NaN
        keys = tl.load(kv + at, written, 0.0).to(DTYPE)
        values = tl.load(kv + at + PAGE * DIM, written, 0.0).to(DTYPE)

        age = (first + token)[:, None] - past[None, :]
        seen = (age >= 0) & (past < end)[None, :]
        if WINDOW:
            seen = seen & (age < WINDOW)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        odds, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(odds.to(DTYPE), values, total * fade[:, None], input_precision="ieee")
        mass = mass * fade + tl.sum(odds, 1)
        peak = higher

    slot = (rows * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(peaks + slot, peak, real)
    tl.store(masses + slot, mass, real)
    tl.store(sums + slot[:, None] * DIM + d[None, :], total, real[:, None] & channels)


@triton.jit
def merge(
    out: tl.tensor, out_stride: tl.tensor, sums: tl.tensor, peaks: tl.tensor, masses: tl.tensor,
    positions: tl.tensor,
    SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: row, query head. Padding rows become zero."""
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_DIM)
    slot = (row * tl.num_programs(1) + head) * SPLITS + tl.arange(0, SPLITS)
    peak = tl.load(peaks + slot)
    weight = tl.exp2(peak - tl.max(peak, 0))
    parts = tl.load(sums + slot[:, None] * DIM + d[None, :], (d < DIM)[None, :], 0.0)
    mixed = tl.sum(parts * weight[:, None], 0) / tl.sum(tl.load(masses + slot) * weight, 0)
    mixed = tl.where(tl.load(positions + row) >= 0, mixed, 0.0)
    tl.store(out + row * out_stride + head * DIM + d, mixed, d < DIM)
