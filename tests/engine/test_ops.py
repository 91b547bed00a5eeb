"""The op table agrees with the recorder and the back ends, which serve or refuse a new op."""

import inspect

import pytest
import torch

from engine.backends.ranks.split import split_program
from engine.backends.reference import ops as reference
from engine.graph.ops import OPS, HeadShape, OpSpec
from engine.graph.plan import Plan
from engine.graph.program import Matrix, Vector
from engine.graph.recorder import Ops
from engine.loading.kernel_sets import CpuKernels, GpuKernels
from engine.loading.self_check import check_kernels
from kvrelay.internal.errors import SetupError
from tests.engine.backends.gpu.harness import device
from tests.engine.harness import BUILDS, FLOAT32, make_backend, one_op, shared_pool


def parameters(function):
    """Those after `self` or `context`."""
    return tuple(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize("op", OPS)
def test_the_recorder_and_the_reference_have_the_tables_arguments(op):
    # A model names a recurrent layer, and the recorder gives the op its place in a state slot.
    recorded = ["layer" if name == "state" else name for name in OPS[op].arguments]
    assert parameters(getattr(Ops, op)) == (*recorded, *OPS[op].options)
    assert parameters(getattr(reference, op)) == OPS[op].arguments + OPS[op].options


def test_an_op_that_the_table_lacks_cannot_be_planned():
    with pytest.raises(ValueError, match=r"no softcap\(x, cap\)"):
        Plan(one_op(softcap, 16))
    with pytest.raises(ValueError, match=r"no scale_add\(x\)"):
        Plan(one_op(lambda ops, x: ops._compute("scale_add", 16, x=x), 16))


def softcap(ops, x):
    return ops._compute("softcap", x.width, x=x, cap=2.0)


@pytest.fixture
def new_op(monkeypatch):
    """Adds a row-wise op to the table and the reference, and to nothing else."""
    samples = {"softcap": lambda ops, heads: softcap(ops, ops.input(64))}
    monkeypatch.setitem(OPS, "softcap", OpSpec(arguments=("x", "cap"), samples=samples))
    monkeypatch.setattr(
        reference, "softcap", lambda context, x, cap: torch.tanh(x / cap) * cap, raising=False
    )


def test_a_new_op_is_checked_unasked_and_kernels_that_lack_it_refuse_it_by_name(new_op):
    checks = check_kernels(CpuKernels(BUILDS[0], shared_pool()), FLOAT32, HeadShape(16))
    (check,) = [check for check in checks if not check.passed]
    assert check.missing and "do not have the op softcap" in check.failure


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_a_gpu_serves_a_new_op_by_plain_torch(new_op, kernels):
    (check,) = check_kernels(GpuKernels(kernels, device()), FLOAT32, HeadShape(16), ops=["softcap"])
    assert check.passed


def test_ranks_repeat_a_new_op_on_whole_rows_and_refuse_it_on_divided_ones(new_op):
    def mlp(ops, x, on_gate=lambda ops, gate: gate):
        gate, up = ops.linear(x, Matrix((("gate_up", 128),), 64)).split(64, 64)
        return ops.linear(ops.silu_mul(on_gate(ops, gate), up), Matrix((("down", 64),), 64))

    before = one_op(lambda ops, x: mlp(ops, softcap(ops, x)), 64, kv_heads=2)
    assert split_program(before, 0, 2).program.calls("softcap") == before.calls("softcap")
    within = one_op(lambda ops, x: mlp(ops, x, softcap), 64, kv_heads=2)
    with pytest.raises(SetupError, match="cannot split this model's softcap"):
        split_program(within, 0, 2)


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        (lambda ops, x, narrow: ops.silu_mul(x, narrow), "shapes"),
        (lambda ops, x, narrow: ops.scale_add(x, 1, narrow), "shapes"),
        (lambda ops, x, narrow: ops.rms_norm(x, Vector((("w", 12),)), 1e-5), "shapes"),
        (lambda ops, x, narrow: ops.rms_norm(x, x, 1e-5), "wrong type"),
        (lambda ops, x, narrow: ops.silu_mul(x, None), "missing"),
    ],
)
def test_a_row_wise_kernel_is_never_given_what_it_cannot_take(record, complaint):
    with pytest.raises(ValueError, match=complaint):
        make_backend("portable", one_op(record, 32, 16))
