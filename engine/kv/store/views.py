"""Where one block of one cache group lies in either cache, and copies between there and a file."""

from collections.abc import Iterator, Sequence

import torch

from engine.kv.paged import PagedKv
from engine.kv.static import StaticKv
from engine.kv.store.file_format import Bytes
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

# The group's layers in order, as one or more runs of [layer, head, 2, position, byte].
BlockView = list[Bytes]


def in_slot(kv: StaticKv, slot: int, block: int, group: int) -> BlockView:
    layout = kv.spec.layout
    layers = layout.groups[group].layers
    first = layout.cache_layer(layers[0])
    positions = slice(block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS)
    return [_as_bytes(kv)[slot, first : first + len(layers), :, :, positions]]


def in_pages(kv: PagedKv, pages: Sequence[int], group: int) -> BlockView:
    """`pages` has one page for each of the group's columns. The last may be partly empty."""
    layout = kv.spec.layout
    num_layers = len(layout.groups[group].layers)
    memory = _as_bytes(kv)
    return [memory[page, : num_layers - i * layout.page_layers] for i, page in enumerate(pages)]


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


def _as_bytes(kv: PagedKv | StaticKv) -> Bytes:
    """In NumPy, which copies without the GIL and starts no threads."""
    return kv.tensor.view(torch.uint8).numpy()
