import os
import re

import psutil
import pytest
import torch

from engine.graph.cache_layout import CacheLayout
from engine.kv import int8_rows
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.kv.static import StaticKv
from engine.kv.transfer import int8

LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def test_static_kv_costs_only_the_tokens_in_it():
    def grown():
        return (psutil.Process().memory_info().rss - before) / (512 * shape.full_token_bytes)

    shape = CacheSpec(CacheLayout.full(32), heads=8, dim=128, dtype=torch.bfloat16)  # an 8B model's
    kv = StaticKv(shape, max_positions=131_072, slots=256)  # 4 TiB
    before = psutil.Process().memory_info().rss
    kv.tensor[3, :, :, :, :512] = 1
    assert 0.9 < grown() < 1.2
    kv.truncate(3, 250)
    assert 0.4 < grown() < 0.7
    assert all(kv.read(3, layer, range(250)).min() == 1 for layer in range(32))
    kv.truncate(3, 0)
    assert grown() < 0.3


@pytest.mark.skipif(LINUX < (5, 14), reason="It needs MADV_POPULATE_WRITE.")
def test_populated_pages_have_their_memory_and_keep_their_content():
    kv = PagedKv(CacheSpec(CacheLayout.full(31), 7, 80, torch.float32), num_pages=64)  # of 4.4 MB
    kv.tensor[3, 0] = 1
    before = psutil.Process().memory_info().rss
    kv.populate([*range(3, 23)])
    assert 0.9 < (psutil.Process().memory_info().rss - before) / kv.tensor[3:23].nbytes < 1.2
    assert kv.tensor[3, 0].min() == 1


@pytest.mark.parametrize(
    ("first", "count"), [(0, 1), (0, 96), (5, 10), (5, 27), (31, 70), (32, 33)]
)
def test_a_paged_write_lands_on_its_own_positions_only(first, count):
    kv, table = (
        PagedKv(CacheSpec(CacheLayout.full(2), 3, 16, torch.bfloat16), num_pages=5),
        [4, 0, 3, 1],
    )
    values, expected = torch.randn(2, 2, count, 16), torch.zeros_like(kv.tensor)
    kv.write(table, 1, 1, first, values)
    for at in range(first, first + count):
        expected[table[at // 32], 1, 1:, :, at % 32] = values[:, :, at - first]
    assert torch.equal(kv.tensor, expected)


def test_int8_keeps_small_values_beside_a_large_channel_and_a_large_position():
    kv = torch.randn(2, 2, 200, 64, generator=torch.Generator().manual_seed(0))
    kv[0, :, :, 3] *= 100
    kv[1, :, 0] *= 100
    kv[1, 1, :, 9] = kv[0, 0, 7] = 0
    error = (int8.dequantize(*int8.quantize(kv)) - kv)[:, :, 1:, 4:]
    assert error[0].abs().max() < 0.02
    assert error[1].square().mean().sqrt() < 0.15  # one scale for each channel would give 0.2


@pytest.mark.parametrize("dim", [64, 96, 20])
def test_int8_rows_keep_a_keys_small_channels_beside_a_large_one(dim):
    kv = torch.randn(3, 2, 50, dim, generator=torch.Generator().manual_seed(0))
    kv[:, 0, :, 3] += 100
    rows = int8_rows.quantize(kv)
    assert rows.shape == (3, 2, 50, dim + 2)
    keys, values = (int8_rows.dequantize(rows) - kv).square().mean((0, 2, 3)).sqrt()
    assert keys < 0.3 / (dim & -dim) ** 0.5  # unrotated, it would be 0.23
    assert values < 0.007


def test_an_int8_cache_rounds_floats_and_copies_its_own_rows():
    kv = PagedKv(CacheSpec(CacheLayout.full(1), 3, 16, torch.int8), num_pages=2)
    values = torch.randn(3, 2, 32, 16).bfloat16()
    kv.write([0], 0, 0, 0, values)
    kv.write([1], 0, 0, 0, kv.tensor[0, 0])
    assert torch.equal(kv.tensor[1, 0], int8_rows.quantize(values))
