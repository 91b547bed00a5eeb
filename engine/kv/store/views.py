"""Where one block of one cache group lies in either cache, and copies between there and a file."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.kv.state_pool import StatePool
from engine.kv.static import StaticKv
from engine.kv.store.file_format import Bytes
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

# The group's layers in order, as one or more runs of [layer, head, 2, position, byte].
BlockView = list[Bytes]


def in_slot(kv: StaticKv, slot: int, block: int, group: int) -> BlockView:
    layers = kv.spec.layout.groups[group].layers
    first = kv.spec.layout.cache_layer(layers[0])
    whole = _layers(kv.spec, group, _as_bytes(kv.tensor)[slot, first:], len(layers))
    return [whole[:, :, :, block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]]


def in_pages(kv: PagedKv, pages: Sequence[int], group: int) -> BlockView:
    """`pages` has one page for each of the group's columns. The last may be partly empty."""
    layout = kv.spec.layout
    num_layers = len(layout.groups[group].layers)
    most = layout.page_layers // layout.groups[group].span
    memory = _as_bytes(kv.tensor)
    return [
        _layers(kv.spec, group, memory[page], min(most, num_layers - i * most))
        for i, page in enumerate(pages)
    ]


def in_states(kv: PagedKv | StaticKv, state_slot: int) -> BlockView:
    """Returns a slot of recurrent state, as [layer, byte]."""
    assert kv.states is not None
    return [_as_bytes(kv.states)[state_slot].reshape(len(kv.spec.layout.states), -1)]


def copy_snapshot(kv: PagedKv | StaticKv, pool: StatePool, key: bytes, sections: Bytes) -> bool:
    """Copies a snapshot out. Returns False if there is none to store, or it went meanwhile."""
    snapshot = pool.snapshot(key)
    if snapshot is None or snapshot.foreign or snapshot.provisional:
        return False
    copy_out(in_states(kv, snapshot.slot), sections)
    return pool.snapshot(key) is snapshot


def copy_out(view: BlockView, sections: Bytes) -> None:
    for run, part in _pairs(view, sections):
        part[:] = run


def copy_in(view: BlockView, sections: Bytes) -> None:
    for run, part in _pairs(view, sections):
        run[:] = part


def _pairs(view: BlockView, sections: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
    """Pairs each run with its part of the file's sections, in the same shape."""
    first = 0
    for run in view:
        yield run, sections[first : first + len(run)].reshape(run.shape)
        first += len(run)


def _layers(spec: CacheSpec, group: int, cache_layers: Bytes, count: int) -> Bytes:
    """Views a unit's leading cache layers as `count` of the group's layers, in their own shape."""
    members = spec.layout.groups[group]
    heads = spec.shape_of(members.layers[0]).heads
    positions = cache_layers.shape[-2]
    size = positions * spec.layer_token_bytes(members.layers[0])
    runs = cache_layers[: count * members.span].reshape(count, -1)
    return runs[:, :size].reshape(count, heads, 2, positions, -1)


def _as_bytes(tensor: Tensor) -> Bytes:
    """Views the bytes in NumPy, which copies without the GIL and starts no threads."""
    return tensor.view(torch.uint8).numpy()
