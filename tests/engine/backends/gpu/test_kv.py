"""Incoming KV, from pinned pages to the card's."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine.backends.gpu.paged_kv import FP8, DeviceKv, StagingKv
from engine.graph.cache_layout import CacheLayout
from engine.kv.spec import CacheSpec
from tests.engine.backends.gpu.harness import device

SHAPE = CacheSpec(CacheLayout.full(2), 3, 16, torch.bfloat16)


def pools(blocks, dtype=SHAPE.dtype):
    staging = StagingKv(SHAPE, blocks, device())
    pool = DeviceKv(replace(SHAPE, dtype=dtype), blocks, device())
    pool.tensor.view(torch.uint8).zero_()
    device().synchronize()
    return staging, pool


def filled(pool):
    return pool.tensor.cpu().float().flatten(1).any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_written_kv_arrives_in_its_pages_and_no_others(dtype):
    staging, pool = pools(5, dtype)
    kv = (torch.randn(2, 3, 2, 64, 16) * 200).bfloat16()  # some of it beyond fp8's range
    for layer in range(2):
        staging.write([4, 1], layer, 0, 0, kv[layer])
    upload = pool.upload(staging, [4, 1], [3, 0])
    while not upload.poll():
        pass
    arrived = torch.cat([pool.tensor[page].cpu().float() for page in (3, 0)], 3)
    largest = torch.finfo(dtype).max
    assert torch.equal(arrived, kv.clamp(-largest, largest).to(dtype).float())
    assert filled(pool) == [0, 3]


def test_fp8_pages_take_half_the_memory():
    assert 2 * pools(3, FP8)[1].tensor.nbytes == pools(3)[1].tensor.nbytes


def test_an_upload_goes_by_pieces_waits_its_turn_and_stops_when_cancelled():
    staging, pool = pools(70)
    staging.tensor.fill_(1)
    upload = pool.upload(staging, list(range(70)), list(range(70)))
    with mock.patch.object(device(), "is_busy_aside", return_value=True):
        assert not upload.poll()
    assert filled(pool) == []
    assert not upload.poll()
    upload.cancel()
    upload.poll()
    assert filled(pool) == list(range(32))


def test_an_upload_is_not_done_until_its_last_piece_has_landed():
    staging, pool = pools(1)
    with mock.patch.object(device(), "aside") as aside:
        aside.side_effect = lambda work: work() or aside.event
        aside.event.query.side_effect = [False, True]
        upload = pool.upload(staging, [0], [0])
        assert [upload.poll(), upload.poll()] == [False, True]
