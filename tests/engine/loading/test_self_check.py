"""The check of a build covers the ops that the served model uses."""

import dataclasses

import pytest

from engine.backends.cpu.backend import NativeBackend
from engine.graph.program import Experts, Matrix
from engine.graph.recorder import Ops
from engine.loading import self_check
from tests.engine.harness import BUILDS, PRECISIONS, every_build, every_format, shared_pool


def served_program():
    ops = Ops(layers=2, kv_heads=2, head_dim=80)
    x = ops.rope(ops.input(320), ops.rope_angles([0.8**i for i in range(20)], 1.3), True)
    x = ops.scale_add(ops.attention(ops.attention(x, 0, 1, window=4096), 1, 1), 0.2)
    gate_up, down = (Experts((Matrix((("w", n),), 320),)) for n in (640, 320))
    x = ops.experts(x, ops.route(x, 1, True), gate_up, down)
    return ops.finish(ops.gelu_mul(x, x))


def agrees(build, format):
    return self_check.agrees_with_reference(
        build, shared_pool(), served_program(), PRECISIONS[format]
    )


@every_build
@every_format
def test_a_sound_build_passes(build, format):
    assert agrees(build, format)


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        ("attention", lambda q, layer, scale, window: (q, layer, scale, 0)),
        ("rope", lambda x, angles, interleaved: (x, angles, False)),
        ("scale_add", lambda x, factor, residual: (x, factor, None)),
        ("gelu_mul", lambda gate, up: (up, gate)),
        ("route", lambda logits, count, normalize: (logits, count, False)),
        ("experts", lambda x, routes, up, down: (x, routes, up, Experts(down.matrices[::-1]))),
    ],
)
def test_a_fault_in_one_op_is_found(monkeypatch, op, fault):
    def miscompiled(program, *rest):
        instructions = tuple(
            dataclasses.replace(i, args=fault(*i.args)) if i.op == op else i
            for i in program.instructions
        )
        return NativeBackend(dataclasses.replace(program, instructions=instructions), *rest)

    monkeypatch.setattr(self_check, "NativeBackend", miscompiled)
    assert not agrees(BUILDS[0], "float32")
