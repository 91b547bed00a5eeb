"""Each kernel against the reference, at sizes that fill no tile exactly."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from engine.backends.gpu import torch_ops
from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.paged_kv import FP8
from engine.backends.gpu.weights import LibraryInt4, Weight, upload_weights, weight_bytes
from engine.backends.reference import ops as reference
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import NO_TOKEN, Batch, Entry, SamplingParams
from engine.graph.ops import OPS, HeadShape
from engine.graph.program import Experts, Matrix, Vector
from engine.loading.kernel_sets import TOLERANCES, GpuKernels
from engine.loading.self_check import check_kernels, disagreement
from engine.weights.formats.precision import Precision
from engine.weights.sources.source import RandomWeights
from tests.engine.backends.gpu.harness import (
    FLOAT32,
    KIND,
    backend,
    both_paths,
    both_paths_slow_triton,
    device,
    error,
    on_a_card,
    record,
)
from tests.engine.harness import slow_but
from tests.support.gpu_stand_in.device import device_of

EXACT = TOLERANCES["float32"]
PRECISIONS = [
    FLOAT32,
    Precision("float16"),
    Precision("bfloat16"),
    Precision("float32", "int8"),
    Precision("float32", "int4"),
    Precision("bfloat16", "int4"),
]
every_format = pytest.mark.parametrize("precision", PRECISIONS, ids=str)


def rows(*counts):
    """A batch of each size."""
    return [[Entry(range(count), 0, range(count // 32 + 1))] for count in counts]


def matrix(outputs, inputs, name="weight"):
    return Matrix(((name, outputs),), inputs)


def vector(size):
    return Vector((("vector", size),))


def run(program, batch, *inputs, kv=None, **options):
    if kv is None:
        kv = torch.zeros(1, 1, 1, 2, 32, 16)
    ours, size = backend(program, **options), len(batch)
    workspace = ours.workspace(Capacity(size, size, len(batch.firsts), size))
    for value, data in zip(program.inputs, inputs, strict=True):
        workspace.view(value).copy_(data)
    run_whole(ours, workspace, batch, kv.to(device().torch))
    return workspace.view(program.output).cpu()


@both_paths_slow_triton
def test_the_self_check_passes(kernels):
    precision = Precision("bfloat16", "int8")
    checks = list(check_kernels(GpuKernels(kernels, device()), precision, HeadShape(16), FP8))
    assert len(checks) == sum(len(spec.samples) for spec in OPS.values() if not spec.cpu_only)
    assert [check for check in checks if not check.passed] == []


def test_the_self_check_names_what_is_wrong_and_what_cannot_run(monkeypatch):
    monkeypatch.setitem(torch_ops._REPLACED, "embed", lambda c, table: -torch_ops.embed(c, table))
    monkeypatch.setitem(torch_ops._REPLACED, "sample", lambda context, logits: logits.argmin(1))
    monkeypatch.setitem(torch_ops._REPLACED, "experts", lambda context, **args: 1 / 0)
    checks = check_kernels(GpuKernels("torch", device()), Precision("bfloat16"), HeadShape(16))
    failed = {check.name: check.failure for check in checks if not check.passed}
    assert failed == {
        "embed": None,
        "sample": None,
        **dict.fromkeys(OPS["experts"].samples, "ZeroDivisionError: division by zero"),
    }


ROWWISE = {
    "norm of rows": lambda ops: ops.rms_norm(ops.input(1100), vector(1100), 1e-5),
    "norm of heads": lambda ops: ops.rms_norm(ops.input(200).split(8, 144)[1], vector(48), 1e-2),
    "scale": lambda ops: ops.scale_add(ops.input(1100), 0.3),
    "scale and add": lambda ops: ops.scale_add(ops.input(70), 2, ops.input(70)),
    "silu": lambda ops: ops.silu_mul(*ops.input(2200).split(1100, 1100)),
    "gelu": lambda ops: ops.gelu_mul(*ops.input(140).split(70, 70)),
    "rope": lambda ops: ops.rope(ops.input(1104), ops.rope_angles([0.7**i for i in range(24)])),
    "partial rope": lambda ops: ops.rope(ops.input(96), ops.rope_angles([1, 0.1, 0.01], 1.3)),
    "interleaved rope": lambda ops: ops.rope(ops.input(96), ops.rope_angles([1, 0.1, 0.01]), True),
    "route": lambda ops: ops.route(ops.input(12), 3, False),
    "normalised route": lambda ops: ops.route(ops.input(5), 5, True),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise_ops(name):
    far_along = [Entry([0, 0], 3000, [0] * 94), Entry([0], 5, [0])]
    assert error(record(ROWWISE[name], head_dim=48), [far_along]) < EXACT


@both_paths
@every_format
def test_linear_and_embed(precision, kernels):
    def ops(ops):
        x = ops.linear(ops.embed(matrix(70, 300, "table")), matrix(45, 300))
        return ops.linear(x, matrix(21, 45), vector(21), ops.input(21))

    worst = error(record(ops), rows(1, 2, 7), precision, kernels=kernels)
    assert worst < TOLERANCES[precision.dtype]


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_codes_over_several_blocks_of_inputs_and_of_rows(quantization):
    precision = Precision("float32", quantization)
    long = record(lambda ops: ops.linear(ops.input(4200), matrix(11, 4200)))
    assert error(long, rows(1), precision) < EXACT
    short = record(lambda ops: ops.linear(ops.input(40), matrix(70, 40)))
    assert error(short, rows(70), precision) < EXACT


@both_paths
def test_the_librarys_int4_serves_the_matrices_that_it_can(kernels):
    if KIND == "cuda":
        pytest.skip("only XPU has it")
    card, precision = device_of(KIND), Precision("bfloat16", "int4")
    card.has_int4_matmul = True
    table, usual, odd = matrix(32, 128, "table"), matrix(48, 128), matrix(20, 48, "odd")
    program = record(lambda ops: ops.linear(ops.linear(ops.embed(table), usual, vector(48)), odd))
    weights = upload_weights(program, RandomWeights(), precision, card)
    assert [type(weights[each]) for each in (table, usual, odd)] == [Weight, LibraryInt4, Weight]
    ours = GpuBackend(program, RandomWeights(), precision, card, kernels=kernels)
    expected = Interpreter(program, RandomWeights(), precision)
    worst = disagreement(ours, card.torch, expected, rows(1, 3), torch.bfloat16)
    assert worst < TOLERANCES["bfloat16"]


def mixture(ops, count=3):
    gate_up = Experts(tuple(matrix(48, 40, f"gate_up.{e}") for e in range(count)))
    down = Experts(tuple(matrix(20, 24, f"down.{e}") for e in range(count)))
    return ops.experts(ops.input(40), ops.route(ops.input(count), 2, False), gate_up, down)


@pytest.mark.parametrize("precision", slow_but(PRECISIONS, [FLOAT32, PRECISIONS[-1]]), ids=str)
def test_experts(precision):
    assert error(record(mixture), rows(1, 2, 3), precision) < TOLERANCES[precision.dtype]


def test_an_expert_may_get_every_row_or_none():
    program = record(lambda ops: mixture(ops, count=8))
    x, logits, batch = torch.randn(20, 40), torch.arange(8.0).expand(20, 8), Batch(rows(20)[0])
    expected = run(program, batch, x, logits, kernels="torch")
    torch.testing.assert_close(run(program, batch, x, logits), expected)


def test_routes_break_ties_as_the_reference_does_and_stay_in_range():
    logits = torch.tensor([[1, 2, 2, 0, 2], [-torch.inf] * 4 + [0], [torch.nan] * 5])
    routes = run(record(lambda ops: ops.route(ops.input(5), 2, True)), Batch(rows(3)[0]), logits)
    torch.testing.assert_close(routes[:2], reference.route(None, logits[:2], 2, True))
    assert len(set(routes[2, :2].tolist()) & set(range(5))) == 2


@every_format
def test_weight_bytes_are_what_is_uploaded(precision):
    program = record(lambda ops: ops.linear(mixture(ops), matrix(9, 20)))
    weights = upload_weights(program, RandomWeights(), precision, device()).values()
    tensors = [field for weight in weights for field in weight if torch.is_tensor(field)]
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert weight_bytes(program, precision, RandomWeights()) == held


def attention(kv_heads, group, dim, window=0):
    def ops(ops):
        size = kv_heads * dim
        queries, keys, values = ops.input((group + 2) * size).split(group * size, size, size)
        ops.store_kv(keys, values, 0)
        return ops.attention(queries, 0, dim**-0.5, window)

    return record(ops, kv_heads, dim)


@both_paths
@pytest.mark.parametrize(
    ("form", "dtype", "kv_dtype"),
    [
        ((2, 1, 16), "float32", None),
        ((1, 7, 24), "float32", None),
        ((1, 2, 256), "bfloat16", None),
        ((1, 2, 32, 40), "float32", None),
        ((1, 2, 32, 1), "float16", None),
        ((1, 2, 32), "float32", FP8),
    ],
    ids=str,
)
def test_attention(monkeypatch, form, dtype, kv_dtype, kernels):
    monkeypatch.setattr(torch_ops, "_PIECE_FLOATS", 700)  # so that the past has many pieces
    chunk = Entry([0] * 18, 60, [5, 1, 7])
    streams = [Entry([0], 0, [2]), Entry([0], 96, [0, 6, 3, 4])]
    batches = [[streams[0], chunk, streams[1]], streams[1:]]
    worst = error(attention(*form), batches, Precision(dtype), kv_dtype, kernels=kernels)
    assert worst < TOLERANCES[dtype]


def test_attention_without_triton_holds_few_of_a_long_prompts_scores(monkeypatch):
    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), options=None):
            if torch.is_tensor(result := function(*args, **options or {})):
                sizes.append(result.numel())
            return result

    monkeypatch.setattr(torch_ops, "_PIECE_FLOATS", 8192)
    sizes, batch = [], Batch([Entry([0] * 64, 1984, [0] * 64)])
    step = reference.ForwardContext(batch, torch.zeros(1, 1, 1, 2, 32, 16), range(64))
    with Sizes():
        torch_ops.attention(step, torch.zeros(64, 32), 0, 1.0, 0)
    assert max(sizes) == 8192  # of 262,144 scores


def test_attention_with_more_heads_in_a_group_than_a_tile_holds():
    assert error(attention(1, 17, 16), [[Entry([0], 40, [1, 0])]]) < EXACT


@pytest.mark.parametrize("kv_dtype", [torch.float16, FP8], ids=str)
def test_kv_saturates_and_unwritten_positions_are_never_used(kv_dtype):
    program, x = attention(1, 1, 16), torch.randn(3, 48)
    x[:, 32] = torch.tensor([1e6, -1e6, 1e6])
    kv = torch.full((2, 1, 1, 2, 32, 16), torch.nan).to(kv_dtype).to(device().torch)
    out = run(program, Batch([Entry([0] * 3, 0, [1])]), x, kv=kv)
    stored, largest = kv.cpu().float(), torch.finfo(kv_dtype).max
    assert stored[1, 0, 0, 1, :3, 0].tolist() == [largest, -largest, largest]
    assert out.isfinite().all() and stored.isfinite().sum() == 3 * 32


def sampling(width):
    def ops(ops):
        ops.sample(logits := ops.sample_rows(ops.input(width)))
        return logits

    return record(ops)


@both_paths
@pytest.mark.parametrize("width", [37, 9000])
def test_draws_are_the_references(kernels, width):
    settings = [(0, 1), (1, 1), (0.7, 0.9), (2, 0.3), (1, 1e-6), (1e-4, 1), (1e6, 0.5)]
    draws = [
        SamplingParams(*each, seed) for seed, each in enumerate(settings * (3 if width < 99 else 1))
    ]
    logits = torch.randn(len(draws), width, generator=torch.Generator().manual_seed(1)) * 2
    logits[7:14] = logits[7:14].round()  # ties
    ours, theirs = (Batch([Entry([0], 0, [0], draw) for draw in draws]) for _ in range(2))
    program = sampling(width)
    workspace = backend(program, kernels=kernels).workspace(Capacity(*[len(draws)] * 4))
    workspace.view(program.inputs[0]).copy_(logits)
    workspace.load(ours, torch.zeros(1, 1, 1, 2, 32, 16, device=device().torch))
    workspace.run(range(1), range(len(draws)), range(1))
    # Tokens are banned as a request bans them: after the model's own logits are found finite.
    workspace.view(program.output)[:, ::3] = logits[:, ::3] = -torch.inf
    workspace.run(range(1, 2), range(len(draws)), range(1))
    reference.sample(reference.ForwardContext(theirs, None, None), logits)
    assert ours.sampled.tolist() == theirs.sampled.tolist()
    assert ours.sampled.tolist() != logits.argmax(1).tolist()


@both_paths
def test_logits_that_are_not_finite_give_no_token(kernels):
    logits = torch.zeros(4, 20)
    logits[:, 7] = torch.tensor([torch.nan, -torch.inf, torch.inf, 99])
    batch = Batch([Entry([0], 0, [0], SamplingParams(1.0, 0.5))] * 4)
    run(sampling(20), batch, logits, kernels=kernels)
    assert batch.sampled.tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 7]


@on_a_card
@pytest.mark.parametrize("precision", [Precision("bfloat16"), *PRECISIONS[3:]], ids=str)
def test_linear_at_full_size(precision):
    program = record(lambda ops: ops.linear(ops.input(14336), matrix(4096, 14336)))
    assert error(program, rows(1, 2, 9, 32, 200), precision) < TOLERANCES[precision.dtype]


@on_a_card
@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("form", [(8, 4, 128), (4, 2, 256, 1024), (8, 4, 64)], ids=str)
def test_attention_at_full_size(form, kv_dtype):
    tables = [range(start, start + 70) for start in range(0, 70 * 12, 70)]
    streams = [Entry([0], 2200 - 150 * i, table) for i, table in enumerate(tables[1:])]
    batches = [streams[:1], streams, [*streams, Entry([0] * 700, 1500, tables[0])]]
    worst = error(attention(*form), batches, Precision("bfloat16"), kv_dtype)
    assert worst < TOLERANCES["bfloat16"]
