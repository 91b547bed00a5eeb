"""Whole small models, graphs, and what a step costs in waits."""

from unittest import mock

import pytest
import torch

from engine.backends.gpu import workspace as workspace_module
from engine.backends.gpu.inputs import Shapes
from engine.backends.gpu.paged_kv import FP8
from engine.graph.backend import Capacity, run_whole, warm_up
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.cache_layout import StateSlots
from engine.loading.kernel_sets import TOLERANCES
from engine.models import record_model
from engine.weights.formats.precision import Precision
from tests.engine.backends.gpu.harness import (
    FLOAT32,
    KIND,
    backend,
    both_paths,
    both_paths_slow_triton,
    device,
    error,
    on_a_card,
)
from tests.engine.families import CASES
from tests.engine.harness import slow_but
from tests.support.models.checkpoints import TINY

SMALL = TINY | {"vocab_size": 100, "num_hidden_layers": 1, "intermediate_size": 48}
SMALL |= {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
# The second and third have one shape, so that a graph is replayed on other tokens and pages.
STEPS = [
    [
        Entry([1, 2, 3], 62, [2, 0, 4], SamplingParams(), 2, StateSlots(1, {65: 3})),
        Entry([4], 7, [1], SamplingParams(), state=StateSlots(2, {8: 2})),
    ],
    [Entry([5], 65, [2, 0, 4], SamplingParams(), state=StateSlots(3, {66: 3}))],
    [Entry([6], 8, [1], SamplingParams(), state=StateSlots(2, {9: 4}))],
]
CAPACITY = Capacity(4, 4, 2, 3)
with_graphs = pytest.mark.skipif(KIND == "xpu", reason="a graph may crash the process there")


def model(name="llama_tied_with_biases", **more):
    model_type, config = CASES[name]
    config = {key: value for key, value in config.items() if key != "num_key_value_heads"}
    if "num_hidden_layers" in config:  # which its other settings depend on
        more.pop("num_hidden_layers", None)
    return record_model(SMALL | {"model_type": model_type} | config | more)[1]


def random_kv(program):
    shape = (5, program.layers, program.kv_heads, 2, 32, program.head_dim)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device().torch)


FEW = ["qwen3_moe_unnormalised", "gemma3_text", "granitemoe", "glm4", "gpt_oss", "gemma4_text"]


@pytest.mark.parametrize("name", slow_but(FEW, FEW[:2]) if KIND == "cpu" else CASES)
def test_families_agree_with_the_reference(name):
    program = model(name, num_hidden_layers=3 if KIND != "cpu" else 1 + (name in FEW[:2]))
    steps = STEPS[:1] if KIND == "cpu" else STEPS
    assert error(program, steps, graphs=KIND != "xpu") < TOLERANCES["float32"]


@pytest.mark.parametrize("name", CASES)
def test_families_agree_without_triton(name):
    assert error(model(name, num_hidden_layers=3), STEPS, kernels="torch") < TOLERANCES["float32"]


def test_only_the_ops_that_triton_lacks_run_as_plain_torch_and_then_there_are_no_graphs():
    mixed = backend(model("gpt_oss"), graphs=True)
    assert (mixed.plain_ops, mixed.graphs) == (["attention", "experts"], False)
    assert backend(model("smollm3"), graphs=True).plain_ops == []


@both_paths
@pytest.mark.parametrize(
    ("precision", "kv_dtype"),
    [(Precision("bfloat16"), None), (Precision("float16", "int4"), None), (FLOAT32, FP8)],
    ids=str,
)
def test_narrow_types_agree_with_the_reference(kernels, precision, kv_dtype):
    worst = error(model(), STEPS[:2], precision, kv_dtype, kernels=kernels)
    assert worst < TOLERANCES[precision.dtype]


def logits_of(ours, workspace, entries, kv):
    run_whole(ours, workspace, batch := Batch(entries), kv)
    return workspace.view(ours.program.output)[: len(batch.sample_rows)].cpu().clone()


@both_paths_slow_triton
def test_pages_that_hold_some_of_the_layers_give_what_whole_pages_give(kernels):
    program = model("gemma3", num_hidden_layers=3, head_dim=16)
    ours = backend(program, kernels=kernels, graphs=kernels == "triton" and KIND != "xpu")
    whole = random_kv(program)
    split = whole.flatten(0, 1)[:, None].clone()  # page 3n + i is layer i of page n
    expected = logits_of(ours, ours.workspace(CAPACITY), STEPS[0], whole)
    entries = [
        each._replace(table=[3 * page + i for page in each.table for i in range(3)])
        for each in STEPS[0]
    ]
    workspace = ours.workspace(CAPACITY)
    run_whole(ours, workspace, Batch(entries, table_columns=3), split)
    torch.testing.assert_close(workspace.view(program.output)[:3].cpu(), expected)
    assert torch.equal(split[:, 0], whole.flatten(0, 1))
    with pytest.raises(ValueError, match="does not fit"):
        workspace.load(Batch(STEPS[0]), split)


@with_graphs
def test_after_a_warm_up_steps_only_replay_and_give_what_launches_give():
    program = model()
    eager, graphed = backend(program), backend(program, graphs=True)
    plain, captured = eager.workspace(CAPACITY), graphed.workspace(CAPACITY)
    kv, other_kv = random_kv(program), random_kv(program)
    warm_up(captured, kv)
    assert torch.equal(kv, other_kv)
    for entries in STEPS:
        with mock.patch.object(device(), "launch", wraps=device().launch) as launch:
            logits = logits_of(graphed, captured, entries, kv)
        assert [call.args[0].__name__ for call in launch.call_args_list] == ["sample"]
        torch.testing.assert_close(logits, logits_of(eager, plain, entries, other_kv))


@with_graphs
def test_graphs_follow_another_cache_and_a_longer_table(monkeypatch):
    monkeypatch.setattr(workspace_module, "_TABLE_PAGES", 1)
    program = model()
    ours, theirs = backend(program, graphs=True), backend(program, kernels="torch")
    captured, plain = ours.workspace(CAPACITY), theirs.workspace(CAPACITY)
    kv, other_kv = random_kv(program), -random_kv(program)
    for entries, cache in [(STEPS[2], kv), (STEPS[1], kv), (STEPS[1], other_kv)]:
        expected = logits_of(theirs, plain, entries, cache.clone())
        torch.testing.assert_close(logits_of(ours, captured, entries, cache), expected)


@both_paths
def test_logits_can_be_edited_before_the_draw_with_one_wait_in_all(kernels):
    program = model()
    workspace = backend(program, kernels=kernels, graphs=KIND != "xpu").workspace(CAPACITY)
    count, kv = len(program.instructions), random_kv(program)
    for forced in ([9, 8, 7], [1, 2, 3]):  # the second is a replay
        with mock.patch.object(device(), "synchronize", wraps=device().synchronize) as wait:
            workspace.load(batch := Batch(STEPS[0]), kv)
            workspace.run(range(count - 1), range(4), range(1))
            workspace.view(program.output)[range(3), forced] += 1000
            workspace.run(range(count - 1, count), range(4), range(1))
        assert (batch.sampled.tolist(), wait.call_count) == (forced, 1)


@both_paths
def test_a_batch_with_no_samples_still_stores_its_kv(kernels):
    program = model()
    ours, kv = backend(program, kernels=kernels), random_kv(program)
    run_whole(ours, ours.workspace(Capacity(2, 2, 1, 0)), Batch([Entry([1, 2], 3, [4])]), kv)
    changed = (kv != random_kv(program)).any(-1)[:, 0, 0, 0]
    assert changed.nonzero().tolist() == [[4, 3], [4, 4]]


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        (Entry([0] * 5, 0, [0]), "exceeds"),
        (Entry([0] * 4, 0, [0], SamplingParams(), 4), "exceeds"),
        (Entry([100], 0, [0]), "vocabulary"),
        (Entry([-1], 0, [0]), "vocabulary"),
        (Entry([0], 0, [5]), "page"),
        (Entry([0, 0], 31, [0]), "position"),
    ],
)
def test_a_batch_that_would_stray_is_refused(entry, complaint):
    program = model()
    with pytest.raises(ValueError, match=complaint):
        backend(program).workspace(CAPACITY).load(Batch([entry]), random_kv(program))


@pytest.mark.parametrize("capacity", [Capacity(200, 200, 40, 56), Capacity(5, 5, 5, 1)])
def test_every_batch_has_a_shape_that_holds_it_and_is_warmed_up(capacity):
    shapes = Shapes(capacity)
    warm = set(shapes.all())
    for rows in range(1, capacity.rows + 1):
        kinds = [False] * (rows <= capacity.sequences) + [True] * (rows > 1)
        for samples in range(min(rows, capacity.samples) + 1):
            for shape in (shapes.of(rows, samples, kind) for kind in kinds):
                assert shape in warm and shape.rows >= rows and shape.samples >= samples


@on_a_card
def test_a_step_waits_for_nothing_else_and_fits_its_estimate():
    if KIND != "cuda":
        pytest.skip("only CUDA reports waits")
    program, capacity = model("qwen3_moe", hidden_size=1024), Capacity(512, 512, 64, 64)
    ours, kv = backend(program, Precision("float32", "int4"), graphs=True), random_kv(program)
    free = device().memory()[0]
    warm_up(workspace := ours.workspace(capacity), kv)
    assert free - device().memory()[0] < ours.workspace_bytes(capacity)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(device(), "synchronize") as wait:
            run_whole(ours, workspace, Batch(STEPS[0]), kv)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        device().synchronize()
    assert wait.call_count == 1
