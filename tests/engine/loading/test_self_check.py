"""The self-check runs every op of the table, and finds a fault in any."""

import dataclasses

import pytest
import torch

from engine.backends.cpu.backend import NativeBackend
from engine.backends.reference import ops as reference
from engine.graph.ops import OPS, HeadShape
from engine.graph.program import Experts, Matrix
from engine.graph.recorder import Ops
from engine.kv import int8_rows
from engine.loading import kernel_sets
from engine.loading.kernel_sets import CpuKernels
from engine.loading.self_check import check_kernels, first_fault, sample_programs
from engine.weights.sources.source import RandomWeights
from tests.engine.harness import BUILDS, FLOAT32, PRECISIONS, every_build, every_format, shared_pool


def served_program():
    ops = Ops(layers=2, kv_heads=2, head_dim=80)
    x = ops.rope(ops.input(320), ops.rope_angles([0.8**i for i in range(20)], 1.3), True)
    x = ops.scale_add(ops.attention(ops.attention(x, 0, 1, window=4096), 1, 1), 0.2)
    gate_up, down = (Experts((Matrix((("w", n),), 320),)) for n in (640, 320))
    x = ops.experts(x, ops.route(x, 1, True), gate_up, down)
    return ops.finish(ops.gelu_mul(x, x))


def failures(build=BUILDS[0], precision=FLOAT32, ops=OPS):
    checks = check_kernels(CpuKernels(build, shared_pool()), precision, HeadShape(80, 2), ops=ops)
    return [check for check in checks if not check.passed]


@every_build
@every_format
def test_a_sound_build_passes(build, format):
    assert failures(build, PRECISIONS[format]) == []


def test_an_int8_cache_is_checked_as_such(monkeypatch):
    def fault():
        kernels = CpuKernels(BUILDS[0], shared_pool())
        return first_fault(kernels, served_program(), RandomWeights(), FLOAT32, torch.int8)

    assert fault() is None
    monkeypatch.setattr(int8_rows, "_rotate", torch.clone)
    assert fault() == "attention: it disagrees with the reference"


@pytest.mark.parametrize("op", OPS)
def test_every_op_in_the_table_is_checked(monkeypatch, op):
    """The reference is made to differ in that op alone."""
    right = getattr(reference, op)

    def wrong(context, **args):
        if op == "sample":
            return right(context, -args["logits"])
        return None if op in ("store_kv", "add_lora") else 1.1 * right(context, **args)

    monkeypatch.setattr(reference, op, wrong)
    assert [check.name for check in failures(ops=[op]) if not check.failure] == [*OPS[op].samples]


@pytest.mark.parametrize("samples", [{}, OPS["silu_mul"].samples], ids=["none", "of another op"])
def test_an_op_cannot_go_without_a_case(monkeypatch, samples):
    monkeypatch.setitem(OPS, "rope", dataclasses.replace(OPS["rope"], samples=samples))
    with pytest.raises(ValueError, match="rope needs sample cases"):
        sample_programs("rope", HeadShape())


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        ("attention", lambda args: {"window": 0}),
        ("rope", lambda args: {"interleaved": False}),
        ("scale_add", lambda args: {"residual": None}),
        ("gelu_mul", lambda args: {"gate": args["up"], "up": args["gate"]}),
        ("route", lambda args: {"normalize": False}),
        ("experts", lambda args: {"down": Experts(args["down"].matrices[::-1])}),
    ],
)
def test_a_fault_in_one_of_a_models_ops_is_named(monkeypatch, op, fault):
    def miscompiled(program, *rest):
        instructions = tuple(
            dataclasses.replace(i, args=i.args | fault(i.args)) if i.op == op else i
            for i in program.instructions
        )
        return NativeBackend(dataclasses.replace(program, instructions=instructions), *rest)

    monkeypatch.setattr(kernel_sets, "NativeBackend", miscompiled)
    kernels = CpuKernels(BUILDS[0], shared_pool())
    found = first_fault(kernels, served_program(), RandomWeights(), FLOAT32)
    assert found.endswith(f"{op}: it disagrees with the reference")
