"""The kernels that write and read KV, against the reference, on every build."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from engine.graph.batch import Batch, Entry
from engine.graph.program import Vector
from engine.kv import int8_rows
from engine.kv.spec import to_rows
from engine.weights.formats.precision import DTYPES
from tests.engine.harness import (
    GivenWeights,
    blank_kv,
    every_build,
    fastest_build_first,
    has_bf16_products,
    one_op,
    randn,
    run,
)

KV_DTYPES = DTYPES | {"int8": torch.int8}
every_dtype = pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=KV_DTYPES)


def store(ops, keys, values):
    ops.store_kv(keys, values, 1)
    return keys


def attention_program(kv_heads, group, dim, window=0, **options):
    return one_op(
        lambda ops, queries: ops.attention(queries, 1, dim**-0.5, window, **options),
        kv_heads * group * dim,
        kv_heads=kv_heads,
        head_dim=dim,
    )


def filled(program, dtype, spans, unit=32, window=0, make=randn):
    """Returns a cache in scattered units, and an entry for each of (cached positions, queries)."""
    needs = [-(-(first + count) // unit) for first, count in spans]
    kv, entries = blank_kv(program, sum(needs), dtype, unit), []
    tables = torch.randperm(sum(needs), generator=torch.Generator().manual_seed(0)).split(needs)
    for (first, count), table in zip(spans, tables, strict=True):
        # Keys that no query sees stay NaN.
        at = torch.arange(max(0, first + 1 - window) if window else 0, first + count)
        rows = to_rows(make(program.kv_heads, 2, len(at), program.head_dim), dtype)
        kv[table[at // unit], 1, :, :, at % unit] = rows.movedim(2, 0)
        entries.append(Entry([0] * count, first, table.tolist()))
    return kv, entries


def tolerance(build, dtype):
    """Queries and weights may be rounded, to bfloat16 or to 16-bit integers."""
    if dtype == torch.float32:
        return 2e-5
    return 0.04 if dtype != torch.float16 and has_bf16_products(build) else 3e-3


@every_build
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_store_kv_rounds_as_torch_does(build, dtype):
    program = one_op(store, 96, 96, kv_heads=2, head_dim=48)
    batch = Batch([Entry([0] * 40, 30, [2, 0, 3]), Entry([0], 5, [1])])
    # From float16's subnormals to beyond its range, and values that lie halfway between two.
    keys = randn(41, 96) * 10.0 ** torch.linspace(-7, 6, 41)[:, None]
    halfway = 1 + torch.arange(41 * 96.0).view(41, 96) * 2**-11
    caches = [blank_kv(program, 4, dtype) for _ in range(2)]
    for name, kv in zip((build, "reference"), caches, strict=True):
        run(name, program, [keys, halfway], batch, kv)
    assert_close(*caches, rtol=0, atol=0, equal_nan=True)


@every_build
@pytest.mark.parametrize("dim", [16, 48, 64, 96, 256])
def test_store_kv_rounds_to_int8_as_the_reference_does(build, dim):
    program = one_op(store, 2 * dim, 2 * dim, kv_heads=2, head_dim=dim)
    batch = Batch([Entry([0] * 40, 30, [2, 0, 3]), Entry([0], 5, [1])])
    sizes = 10.0 ** torch.linspace(-7, 6, 41)[:, None]
    keys, values = (randn(41, 2 * dim, seed=seed) * sizes for seed in (0, 1))
    keys[3] = values[4] = 0
    values[5, 0] = torch.nan
    ours, theirs = (blank_kv(program, 4, torch.int8) for _ in range(2))
    run(build, program, [keys, values], batch, ours)
    run("reference", program, [keys, values], batch, theirs)
    # A rotated key may differ in its last bit, and so a code may round the other way.
    assert (ours != theirs).sum() <= 3
    ours, theirs = int8_rows.dequantize(ours), int8_rows.dequantize(theirs)
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert ((ours - theirs).norm(dim=-1) <= 0.01 * theirs.norm(dim=-1))[
        ~theirs.isnan().any(-1)
    ].all()


@fastest_build_first
@every_dtype
@settings(max_examples=20)
@given(
    # (cached positions, queries) for each sequence
    spans=st.lists(
        st.tuples(st.integers(0, 300), st.integers(1, 9) | st.integers(1, 70)),
        min_size=1,
        max_size=4,
    ),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    dim=st.sampled_from([16, 48, 64, 80, 96, 128]),
    unit=st.sampled_from([32, 1024]),
    window=st.just(0) | st.integers(1, 200),
)
@example(
    spans=[(0, 1), (2100, 1), (31, 1), (32, 1)], kv_heads=1, group=3, dim=64, unit=32, window=0
)
@example(spans=[(2100, 1), (700, 1), (5, 1)], kv_heads=1, group=3, dim=64, unit=32, window=600)
@example(spans=[(0, 193), (95, 12)], kv_heads=1, group=2, dim=256, unit=32, window=0)
@example(spans=[(0, 110), (95, 3)], kv_heads=1, group=4, dim=512, unit=32, window=0)
@example(spans=[(0, 400), (130, 9)], kv_heads=1, group=1, dim=80, unit=32, window=101)
@example(spans=[(0, 200), (63, 1)], kv_heads=1, group=1, dim=16, unit=32, window=1)
def test_attention(build, dtype, spans, kv_heads, group, dim, unit, window):
    program = attention_program(kv_heads, group, dim, window)
    kv, entries = filled(program, dtype, spans, unit, window)
    batch = Batch(entries)
    queries = [2 * randn(len(batch), kv_heads * group * dim, seed=1)]
    actual, expected = (run(name, program, queries, batch, kv) for name in (build, "reference"))
    # The tolerance is for heads of up to 256. A wider one adds up the rounding of more channels.
    allowed = tolerance(build, dtype) * max(dim / 256, 1) ** 0.5
    assert_close(actual, expected, rtol=0, atol=allowed)


@every_build
@every_dtype
@pytest.mark.parametrize(
    ("first", "rows", "group", "window"),
    [
        (0, 8, 1, 0),
        (125, 5, 3, 0),  # into the next split
        (1908, 8, 1, 0),  # past the length at which the splits grow
        (700, 7, 2, 3),
        (2555, 8, 1, 1915),  # a window that has every split
    ],
)
def test_a_few_rows_of_a_sequence_get_exactly_what_each_would_alone(
    build, dtype, first, rows, group, window
):
    program = attention_program(2, group, 48, window)
    kv, [stream, entry] = filled(program, dtype, [(40, 1), (first, rows)], window=window)
    queries = 3 * randn(1 + rows, 2 * group * 48, seed=1)
    together = run(build, program, [queries], Batch([stream, entry]), kv)
    alone = [Entry([0], first + row, entry.table) for row in range(rows)]
    assert torch.equal(together, run(build, program, [queries], Batch([stream, *alone]), kv))


def flat(*shape):
    """Every product has one sign and the largest size, so integer sums are as large as can be."""
    return torch.full(shape, 3.0)


def one_large_channel(*shape):
    """As in Qwen's keys, where it is the same at every position."""
    kv = randn(*shape)
    kv[:, 0, :, 5] += 100
    return kv


def one_large_position(*shape):
    kv = randn(*shape)
    kv[:, 1, 50] *= 100
    return kv


def rising(*shape):
    """Scores keep outgrowing the running maximum."""
    kv = randn(*shape)
    kv[:, 0, :, 5] += torch.arange(shape[2]) / 2
    return kv


@every_build
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=["bfloat16", "int8"])
@pytest.mark.parametrize("make", [flat, one_large_channel, one_large_position, rising])
def test_attention_to_uneven_kv(build, dtype, make):
    program = attention_program(1, 2, 64)
    kv, entries = filled(program, dtype, [(200, 40), (300, 2)], make=make)
    batch, queries = Batch(entries), [1 + randn(42, 128, seed=1).bfloat16().float() / 4]
    actual, expected = (run(name, program, queries, batch, kv) for name in (build, "reference"))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.1 if has_bf16_products(build) else 0.01)


@fastest_build_first
@every_dtype
@pytest.mark.parametrize(("window", "chunked"), [(0, False), (40, False), (7, True), (130, True)])
def test_sinks_and_chunks(build, dtype, window, chunked):
    # From a sink that takes nothing to one that takes all. The short sequences cross a chunk's end.
    source = GivenWeights(sinks=torch.tensor([-200.0, 0, 3, 6, 10, 200]))
    program = attention_program(2, 3, 32, window, chunked=chunked, sinks=Vector((("sinks", 6),)))
    kv, entries = filled(program, dtype, [(0, 1), (255, 8), (100, 300), (390, 1)], window=window)
    batch = Batch(entries)
    queries = [2 * randn(len(batch), 6 * 32, seed=1)]
    actual, expected = (
        run(name, program, queries, batch, kv, source=source) for name in (build, "reference")
    )
    assert_close(actual, expected, rtol=0, atol=tolerance(build, dtype))


@every_build
@pytest.mark.parametrize("window", [0, 100])
def test_marked_runs_attend_both_ways_and_never_into_the_next_sequence(build, window):
    def record(ops, queries, marks):
        return ops.attention(queries, 1, 32**-0.5, window, both_ways=marks)

    program = one_op(record, 2 * 3 * 32, 1, kv_heads=2, head_dim=32)
    kv, entries = filled(program, torch.float32, [(45, 420), (7, 5)], window=window)
    marks = torch.zeros(425, 1)
    for rows in (slice(0, 20), slice(21, 300), slice(400, 423)):
        marks[rows] = 1
    queries = randn(425, 192)
    ours = run(build, program, [queries, marks], Batch(entries), kv)
    expected = run("reference", program, [queries, marks], Batch(entries), kv)
    assert_close(ours, expected, rtol=0, atol=2e-5)

    causal = run(build, program, [queries, 0 * marks], Batch(entries), kv)
    differs = (ours - causal).abs().amax(1) > 1e-4
    assert differs.nonzero()[:, 0].tolist() == [
        *range(19),
        *range(21, 299),
        *range(400, 419),
        420,
        421,
    ]
