"""Checks kernels against the reference, to catch a bad CPU, driver or compiler.

It runs the sample cases of the op table. A node checks the ops of its model at start-up, and
`kvrelay doctor` checks them all.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Backend, Capacity, MissingKernelError, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.cache_layout import StateSlots
from engine.graph.ops import OPS, HeadShape, Sharding
from engine.graph.program import Matrix, Program
from engine.graph.recorder import Ops
from engine.kv.spec import to_rows
from engine.loading.kernel_sets import TOLERANCES, GpuKernels, KernelSet
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.held import held_formats
from engine.weights.sources.source import RandomWeights, Source
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

_LARGE_BATCHES = ([Entry([0] * 512, 0, range(512 // BLOCK_TOKENS))], [Entry([0], 0, [0])])


class Check(NamedTuple):
    """The result of one sample case."""

    name: str
    error: float  # of the worst row, as a share of its norm
    tolerance: float
    failure: str | None = None  # why it could not run
    missing: bool = False  # whether that is because the op has no kernel

    @property
    def passed(self) -> bool:
        return self.failure is None and self.error <= self.tolerance


def first_fault(
    kernels: KernelSet,
    program: Program,
    source: Source,
    precision: Precision,
    kv_dtype: torch.dtype | None = None,
    product: tuple[int, int] | None = None,
) -> str | None:
    """Checks a model's ops, with its heads and in each of its formats. Returns what is wrong."""
    used = dict.fromkeys(instruction.op for instruction in program.instructions)
    options = _options_of(program)
    variants = precision.variants(held_formats(program, source, precision).values())
    first, *others = _head_shapes(program) or [HeadShape()]
    on_the_cache = [op for op in used if OPS[op].sharding is Sharding.HEADS]
    checks = [check_kernels(kernels, v, first, kv_dtype, product, used, options) for v in variants]
    checks += [
        check_kernels(kernels, variants[0], heads, kv_dtype, None, on_the_cache, options)
        for heads in others
    ]
    for check in itertools.chain(*checks):
        if not check.passed:
            return f"{check.name}: {check.failure or 'it disagrees with the reference'}"
    return None


def _head_shapes(program: Program) -> list[HeadShape]:
    """Returns each shape of heads that the program attends with, once."""
    shapes = []
    for attention in program.calls("attention") + program.calls("self_attention"):
        kv = program.shape_of(attention.args.get("layer", 0))
        shapes.append(HeadShape(kv.dim, attention.args["queries"].width // kv.width))
    return list(dict.fromkeys(shapes))


def _options_of(program: Program) -> set[str]:
    instructions = program.instructions
    return {name for each in instructions for name in OPS[each.op].options if name in each.args}


def check_kernels(
    kernels: KernelSet,
    precision: Precision,
    heads: HeadShape,
    kv_dtype: torch.dtype | None = None,
    product: tuple[int, int] | None = None,
    ops: Iterable[str] | None = None,
    options: Set[str] | None = None,
) -> Iterator[Check]:
    """Yields a result for each sample case of `ops`, or of all that these kernels may be given.

    If `options` is given, the cases that set any other are left out.

    `product` is the outputs and inputs of a large matrix to try too: some drivers multiply small
    matrices rightly, and give NaN from 512 by 512.
    """
    kv_dtype = kv_dtype or DTYPES[precision.dtype]
    batches = _batches(kernels.prompt_rows)
    if ops is None:
        on_gpu = isinstance(kernels, GpuKernels)
        ops = [op for op, spec in OPS.items() if not (on_gpu and spec.cpu_only)]
    for op in ops:
        for name, program in sample_programs(op, heads).items():
            if options is None or _options_of(program) <= options:
                yield _check(name, kernels, program, precision, batches, kv_dtype)
    if product:
        outputs, inputs = product
        recorder = Ops(1, heads.kv_heads, heads.dim)
        out = recorder.linear(recorder.input(inputs), Matrix((("weight", outputs),), inputs))
        program = recorder.finish(out)
        yield _check("large linear", kernels, program, precision, _LARGE_BATCHES, kv_dtype)


def sample_programs(op: str, heads: HeadShape) -> dict[str, Program]:
    """Records an op's sample cases. Raises ValueError unless there are some, and all call it."""
    programs = {}
    for name, record in OPS[op].samples.items():
        recorder = Ops(1, heads.kv_heads, heads.dim)
        programs[name] = recorder.finish(record(recorder, heads))
    if not programs or not all(program.calls(op) for program in programs.values()):
        raise ValueError(f"The op {op} needs sample cases, each of which calls it")
    return programs


def _batches(prompt_rows: Sequence[int]) -> list[list[Entry]]:
    """Returns a batch of each prompt beside a live stream, and then one of that stream alone."""
    stream_pages = [4, 0, 2, 5]
    stream = Entry(
        [7], 99, stream_pages, SamplingParams(1.0), state=StateSlots(1, {100: 1}), adapter=2
    )._replace(rope_shift=-40)
    batches = []
    for rows in prompt_rows:
        first = 20  # within a page
        pages = [3, 1, *range(6, 6 + (first + rows) // BLOCK_TOKENS - 1)]
        state = StateSlots(2, {first + 1: 3, first + rows: 4})
        prompt = Entry(range(rows), first, pages, SamplingParams(0.9, 0.6, 1), 4, state, adapter=1)
        batches.append([prompt, stream])
    # Its state is the last prompt's, so that the result shows whether that was written rightly.
    alone = Entry([5], 100, stream_pages, SamplingParams(), state=StateSlots(4, {101: 1}))
    return [*batches, [alone]]


def _check(
    name: str,
    kernels: KernelSet,
    program: Program,
    precision: Precision,
    batches: Sequence[list[Entry]],
    kv_dtype: torch.dtype,
) -> Check:
    tolerance = kernels.tolerance(precision)
    attends = any(each.op.endswith("attention") for each in program.instructions)
    if kv_dtype == torch.int8 and attends:  # its products are then 16-bit
        tolerance = max(tolerance, TOLERANCES["bfloat16"])
    try:
        expected = Interpreter(program, RandomWeights(), precision)
        backend = kernels.load(program, precision)
        worst = disagreement(backend, kernels.memory, expected, batches, kv_dtype)
    except MissingKernelError as error:
        return Check(name, torch.inf, tolerance, str(error), missing=True)
    except Exception as error:  # compilers and drivers raise anything
        return Check(name, torch.inf, tolerance, f"{type(error).__name__}: {error}")
    return Check(name, worst, tolerance)


def disagreement(
    backend: Backend,
    device: torch.device,
    expected: Backend,
    batches: Sequence[list[Entry]],
    kv_dtype: torch.dtype,
) -> float:
    """Returns the worst row's error, as a share of its norm, on random inputs and a random cache.

    It is infinite if the two back ends draw different tokens.
    """
    ours, our_tokens = _results(backend, batches, kv_dtype, device)
    theirs, their_tokens = _results(expected, batches, kv_dtype, torch.device("cpu"))
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    return float(errors.nan_to_num(torch.inf).max()) if our_tokens == their_tokens else torch.inf


def _results(
    backend: Backend, batches: Sequence[list[Entry]], kv_dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, list[int]]:
    """Runs the batches in turn. Returns the output's rows, and the tokens that were drawn."""
    program = backend.program
    generator = torch.Generator().manual_seed(0)
    pages = 1 + max(page for entries in batches for entry in entries for page in entry.table)
    shape = (pages, program.layers, program.kv_heads, 2, BLOCK_TOKENS, program.head_dim)
    kv = to_rows(torch.randn(shape, generator=generator), kv_dtype).to(device)
    states = None
    if floats := program.cache.state_floats:
        states = (0.1 * torch.randn(5, floats, generator=generator)).to(device)
    most = max(len(Batch(entries)) for entries in batches)
    workspace = backend.workspace(Capacity(most, most, max(map(len, batches)), most))
    outputs: list[Tensor] = []
    tokens: list[int] = []
    for entries in batches:
        batch = Batch(entries, states=states)
        for value in program.inputs:
            workspace.view(value).copy_(torch.randn(most, value.width, generator=generator))
        run_whole(backend, workspace, batch, kv)
        is_sampled = program.first_sampled_op < len(program.instructions)
        rows = len(batch.sample_rows) if is_sampled else len(batch)
        outputs.append(workspace.view(program.output)[:rows].to("cpu", copy=True))
        tokens += batch.sampled.tolist()
    return torch.cat(outputs), tokens
