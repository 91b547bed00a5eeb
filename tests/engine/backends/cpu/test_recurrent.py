"""The recurrent kernels against the reference: their results, and every state that they leave."""

import pytest
import torch
from torch.testing import assert_close

from engine.graph.backend import Capacity
from engine.graph.batch import ZERO_STATE, Batch, Entry, StateSlots
from engine.graph.program import Vector
from engine.graph.recorder import Ops
from tests.engine.harness import (
    GivenWeights,
    blank_kv,
    every_build,
    make_backend,
    one_op,
    randn,
)

SLOTS = 12


def vector(name, size):
    return Vector(((name, size),))


def conv(channels, taps):
    weight = Vector((("weight", channels),), taps=taps)
    bias = vector("bias", channels) if taps % 2 else None
    return one_op(lambda ops, x: ops.causal_conv(x, weight, bias, 0), channels)


def recurrence(op, heads, key_heads, key_dim, value_dim):
    ops = Ops(1, 1, 16)
    widths = (key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads)
    *common, beta = ops.input(sum(widths)).split(*widths)
    decay = (vector("a_log", heads), vector("dt_bias", heads))
    if op == "mamba":
        return ops.finish(ops.selective_scan(*common, *decay, vector("skip", heads), key_heads, 0))
    return ops.finish(ops.gated_delta_rule(*common, beta, *decay, key_heads, op == "tiled", 0))


PROGRAMS = {
    "conv": conv(1040, 4),
    "short conv": conv(16, 2),
    "long conv": conv(48, 7),
    "delta": recurrence("delta", 4, 2, 128, 128),
    "tiled delta": recurrence("tiled", 6, 2, 16, 48),
    "one wide delta head": recurrence("delta", 1, 1, 256, 208),  # which the threads cut up
    "mamba": recurrence("mamba", 4, 1, 128, 64),
    "grouped mamba": recurrence("mamba", 4, 2, 32, 16),
}
every_program = pytest.mark.parametrize("name", PROGRAMS)


def entry(first, rows, source, targets):
    return Entry([0] * rows, first, [0] * 8, state=StateSlots(source, targets))


def run(build, program, entries, x, tile_rows=None):
    """Returns the results and the state slots. The heads' memories range from endless to none."""
    states = 0.1 * randn(SLOTS, program.cache.state_floats)
    states[ZERO_STATE] = 0
    batch = Batch(entries, states=states)
    a_log = program.instructions[0].args.get("a_log")
    source = GivenWeights(a_log=torch.linspace(-9, 4, a_log.size if a_log else 1))
    backend = make_backend(build, program, source=source)
    workspace = backend.workspace(Capacity(len(x), len(x), len(entries), 0))
    workspace.view(program.inputs[0]).copy_(x)
    workspace.load(batch, blank_kv(program, 1))
    step = tile_rows or len(x)
    for start in range(0, len(x), step):
        workspace.run(range(1), range(start, min(start + step, len(x))), range(1))
    return workspace.view(program.output).clone(), states


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, rtol=1e-5, atol=2e-6 * float(theirs.abs().max()))


@every_build
@every_program
def test_a_batch_of_prompts_snapshots_drafts_and_streams(build, name):
    program = PROGRAMS[name]
    entries = [
        entry(0, 75, ZERO_STATE, {32: 1, 34: 2, 75: 3}),
        entry(90, 1, 4, {91: 4}),
        entry(40, 3, 5, {41: 6, 42: 7, 43: 8}),
        entry(7, 9, 9, {16: 9}),
        entry(40, 8, 5, {48: 10}),  # a second fork of slot 5
    ]
    x = randn(96, program.inputs[0].width, seed=1)
    expected = run("reference", program, entries, x)
    assert_near(run(build, program, entries, x), expected)
    assert_near(run(build, program, entries, x, tile_rows=26), expected)


@every_build
@every_program
def test_a_draft_gives_the_bits_of_its_tokens_one_by_one(build, name):
    program = PROGRAMS[name]
    x = randn(5, program.inputs[0].width, seed=1)
    one_by_one, states = run(build, program, [entry(0, 4, 1, {4: 2})], x[:4], tile_rows=1)
    entries = [entry(0, 4, 1, {1: 3, 2: 4, 3: 5, 4: 2}), entry(9, 1, 6, {10: 6})]
    drafted, drafted_states = run(build, program, entries, x)
    assert torch.equal(drafted[:4], one_by_one)
    assert torch.equal(drafted_states[:3], states[:3])


@every_build
@pytest.mark.parametrize("name", ["tiled delta", "grouped mamba"])
@pytest.mark.parametrize("rows", ["zero", "equal", "huge"])
def test_extreme_rows(build, name, rows):
    """Equal keys are the worst case of a chunk's triangular solve, and huge gates overflow exp."""
    program = PROGRAMS[name]
    x = randn(40, program.inputs[0].width, seed=1)
    x = {"zero": 0 * x, "equal": 5 * x[:1].expand_as(x), "huge": 100 * x}[rows]
    entries = [entry(0, 38, 1, {38: 1}), entry(0, 2, 2, {2: 2})]
    assert_near(run(build, program, entries, x), run("reference", program, entries, x))


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (conv(24, 4), "shapes"),
        (conv(16, 9), "shapes"),
        (recurrence("delta", 2, 2, 24, 16), "multiples of 16"),
        (recurrence("mamba", 2, 1, 16, 272), "up to 256"),
        (one_op(lambda ops, x: ops.gather_columns(x, 8, [0, 2]), 16), "shapes"),
        (one_op(Ops.sigmoid_mul, 2, 16), "shapes"),
    ],
)
def test_a_kernel_is_never_given_what_it_cannot_take(program, complaint):
    with pytest.raises(ValueError, match=complaint):
        make_backend("portable", program)
