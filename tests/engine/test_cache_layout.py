"""How layers are dealt into pages, and which blocks a window needs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.graph.cache_layout import CacheLayout, Full, Window
from engine.graph.recorder import Ops


def gemma(layers):
    return CacheLayout.of([Window(512) if (n + 1) % 6 else Full() for n in range(layers)])


@pytest.mark.parametrize(
    ("layers", "page_layers", "columns"), [(26, 4, 7), (34, 5, 7), (48, 8, 6), (62, 5, 13)]
)
def test_the_pages_of_each_size_of_gemma_3(layers, page_layers, columns):
    layout = gemma(layers)
    assert (layout.page_layers, layout.num_columns) == (page_layers, columns)


@given(st.lists(st.sampled_from([Full(), Window(8), Window(70)]), min_size=1, max_size=70))
def test_every_layer_has_a_place_of_its_own_in_a_group_that_keeps_enough(kinds):
    layout = CacheLayout.of(kinds)
    assert sorted(map(layout.cache_layer, range(len(kinds)))) == list(range(len(kinds)))
    assert layout.num_columns == -(-len(kinds) // layout.page_layers)
    assert layout.num_columns * layout.page_layers <= len(kinds) * 9 / 8
    for layer, kind in enumerate(kinds):
        group = layout.groups[layout.group_of(layer)]
        assert layout.cache_layer(layer) // layout.page_layers in group.columns
        assert group.kind.first_block(999) <= kind.first_block(999)
        assert layout.without_windows().cache_layer(layer) == layout.cache_layer(layer)


@given(st.integers(1, 200), st.integers(0, 500), st.integers(1, 300), st.integers(1, 100))
def test_a_windows_blocks_cover_a_step_and_keep_to_their_bound(size, position, more, chunk):
    window, length = Window(size), position + more
    blocks = window.blocks(position, length, chunk)
    assert blocks.start == max(position - size + 1, 0) // 32
    assert (min(position + chunk, length) - 1) // 32 in blocks
    assert len(blocks) <= window.most_blocks(length, chunk)


@pytest.mark.parametrize("window", [0, 41])
def test_a_layer_may_not_attend_further_back_than_it_keeps(window):
    ops = Ops([Window(40)], kv_heads=1, head_dim=16)
    with pytest.raises(ValueError, match="further back"):
        ops.attention(ops.input(16), 0, 1.0, window)
