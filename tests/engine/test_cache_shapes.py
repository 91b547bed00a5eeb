"""Cache groups whose heads differ, as Gemma 4's windowed and global layers do."""

import itertools

import numpy as np
import pytest
import torch

from engine.graph.backend import Capacity
from engine.graph.batch import Batch, Entry
from engine.graph.cache_layout import Full, KvShape, State, Window
from engine.graph.recorder import Ops
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.kv.static import StaticKv
from engine.kv.store import views
from tests.engine.harness import BUILDS, make_backend, randn

# The windowed and the global layers' heads, in the proportions of three sizes of Gemma 4.
SHAPES = [((1, 16), (1, 32)), ((8, 16), (2, 32)), ((3, 32), (2, 48))]
every_shape = pytest.mark.parametrize("shapes", SHAPES, ids=str)
ROWS = 64


def kinds_of(shapes):
    narrow, wide = (KvShape(*shape) for shape in shapes)
    return [Window(40, narrow), Window(40, narrow), Full(wide)] * 3


def stores_all_and_attends(kinds, layer):
    """Records a program that stores every layer's KV, and then attends to one layer."""
    ops = Ops([*kinds, None], 1, 16)
    for index, kind in enumerate(kinds):
        ops.store_kv(ops.input(kind.shape.width), ops.input(kind.shape.width), index)
    queries = ops.input(2 * kinds[layer].shape.width)
    return ops.finish(ops.attention(queries, layer, 0.2, getattr(kinds[layer], "size", 0)))


@every_shape
@pytest.mark.parametrize("build", ["reference", BUILDS[0]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.int8, 0.06)])
def test_each_layer_attends_to_its_own_kv_a_head_at_a_time(shapes, build, dtype, tolerance):
    kinds = kinds_of(shapes)
    for layer in (1, 2, 7, 8):
        program = stores_all_and_attends(kinds, layer)
        columns = program.cache.num_columns
        kv = PagedKv(CacheSpec.of(program, dtype), 2 * columns)
        workspace = make_backend(build, program).workspace(Capacity(ROWS, ROWS, 1, 0))
        inputs = [randn(ROWS, value.width, seed=value.id) for value in program.inputs]
        for value, data in zip(program.inputs, inputs, strict=True):
            workspace.view(value).copy_(data)
        workspace.load(Batch([Entry([0] * ROWS, 0, range(2 * columns)[::-1])], columns), kv.tensor)
        workspace.run(range(len(kinds)), range(ROWS), range(program.kv_heads))
        for head in range(program.kv_heads):
            workspace.run(range(len(kinds), len(kinds) + 1), range(ROWS), range(head, head + 1))

        own = inputs[-1], inputs[2 * layer], inputs[2 * layer + 1]
        heads = [each.view(1, ROWS, -1, kinds[layer].shape.dim).transpose(1, 2) for each in own]
        seen = torch.ones(ROWS, ROWS, dtype=torch.bool).tril()
        seen = seen.triu(1 - getattr(kinds[layer], "size", ROWS))
        expected = torch.nn.functional.scaled_dot_product_attention(
            *heads, seen, scale=0.2, enable_gqa=True
        )
        expected = expected[0].transpose(0, 1).flatten(1)
        torch.testing.assert_close(workspace.view(program.output), expected, rtol=0, atol=tolerance)


@every_shape
def test_a_truncated_slot_goes_through_files_into_pages(shapes):
    kinds = kinds_of(shapes)
    spec = CacheSpec.of(stores_all_and_attends(kinds, 0), torch.float32)
    columns = spec.layout.num_columns
    static = StaticKv(spec, 1024, slots=2)
    written, copied = PagedKv(spec, 2 * columns), PagedKv(spec, 2 * columns)
    for layer, kind in enumerate(kinds):
        kv = randn(kind.shape.heads, 2, 1024, kind.shape.dim, seed=layer)
        static.write([1], layer, 0, 0, kv)
        written.write(range(2 * columns), layer, 0, 0, kv[:, :, :ROWS])
    static.truncate(1, ROWS)
    assert not any(static.read(1, layer, range(128, 1024)).any() for layer in range(len(kinds)))

    for block, (index, group) in itertools.product(range(2), enumerate(spec.layout.groups)):
        size = 32 * spec.layer_token_bytes(group.layers[0])
        sections = np.empty((len(group.layers), size), np.uint8)
        views.copy_out(views.in_slot(static, 1, block, index), sections)
        pages = [columns * block + column for column in group.columns]
        views.copy_in(views.in_pages(copied, pages, index), sections)
    assert torch.equal(copied.tensor, written.tensor)


@pytest.mark.parametrize(
    ("kinds", "complaint"),
    [
        ([Full(KvShape(1, 32)), Full()], "one shape"),
        ([Full(), None, Full()], "last layers"),
        ([State(), Window(8), Full()], "no windows"),
        ([State()], "full attention"),
    ],
)
def test_layers_that_no_cache_can_hold_are_refused(kinds, complaint):
    with pytest.raises(ValueError, match=complaint):
        Ops(kinds, 1, 16)
