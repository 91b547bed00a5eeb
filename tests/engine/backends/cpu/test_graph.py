"""The native graph refuses whatever would take a kernel outside its memory."""

import pytest

from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.program import Matrix
from engine.graph.recorder import Ops
from engine.models import record_model
from tests.engine.harness import blank_kv, make_backend
from tests.support.models.checkpoints import TINY


@pytest.fixture(scope="module")
def backend():
    _, program = record_model(TINY | {"model_type": "llama", "vocab_size": 100})
    return make_backend("portable", program)


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ([Entry([100], 0, [0])], "vocabulary"),
        ([Entry([-1], 0, [0])], "vocabulary"),
        ([Entry([1], 0, [2])], "outside the KV cache"),
        ([Entry([1], 0, [-1])], "outside the KV cache"),
        ([Entry([1, 1], 31, [0])], "outside the KV cache"),
        ([Entry([], 0, [0]), Entry([1], 0, [0])], "empty"),
        ([Entry([1] * 9, 0, [0])], "larger than the workspace"),
        ([Entry([1], 0, [0])] * 3, "larger than the workspace"),
        ([Entry([1], 0, [0], SamplingParams())] * 2, "larger than the workspace"),
        ([Entry([1] * 5, 0, [0])], "more rows than a tile"),
    ],
)
def test_a_bad_batch_is_refused(backend, entries, complaint):
    workspace = backend.workspace(Capacity(rows=8, tile_rows=4, sequences=2, samples=1))
    with pytest.raises(ValueError, match=complaint):
        run_whole(backend, workspace, Batch(entries), blank_kv(backend.program, 2))


def test_another_models_cache_is_refused(backend):
    workspace = backend.workspace(Capacity(1, 1, 1, 0))
    kv = blank_kv(backend.program, 2)[:, :1].contiguous()
    with pytest.raises(ValueError, match="does not fit"):
        workspace.load(Batch([Entry([1], 0, [0])]), kv)


def test_a_table_of_several_columns_is_checked_in_all_of_them(backend):
    workspace = backend.workspace(Capacity(1, 1, 1, 0))
    kv = blank_kv(backend.program, 3)[:, :1].contiguous()
    workspace.load(Batch([Entry([1], 0, [2, 0, 1])], table_columns=3), kv)
    for table in ([2, 0, 3], [2, 0]):
        with pytest.raises(ValueError, match="outside the KV cache"):
            workspace.load(Batch([Entry([1], 0, table)], table_columns=3), kv)


def test_a_misshapen_op_is_refused():
    ops = Ops(1, 1, 16)
    program = ops.finish(ops.linear(ops.input(8), Matrix((("w", 4),), 9)))
    with pytest.raises(ValueError, match="shapes"):
        make_backend("portable", program)
