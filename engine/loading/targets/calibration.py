"""Times a model on the CPU at start-up, for a node's first predictions.

It times the work of a long prompt itself. A short step is no guide to that: its linears run other
kernels, the reading of its weights overlaps its arithmetic, and it has next to no attention.
"""

import time
from collections.abc import Callable
from functools import partial

from engine.backends.cpu import _native
from engine.full_pass import TILE_ROWS
from engine.graph.backend import Backend, Capacity, run_whole
from engine.graph.batch import Entry, SamplingParams
from engine.graph.ops import cost_of
from engine.graph.plan import Stage, StageKind
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.kv.states import trial_batch
from engine.speed import Speedometer, flops, guess_from_rates
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

_CONTEXT = 2048  # the positions before the timed tokens
_STEP_SECONDS = 0.1  # for which a step of one token is repeated
_LAYERS_SECONDS = 0.5  # for which further layers are timed
_LEAST_LAYERS = 2


def time_layers(
    backend: Backend, cache_spec: CacheSpec, pool: _native.Pool, step_tokens: int | None
) -> Speedometer:
    """`step_tokens` is the most in a decode node's step, and None on a prefill node."""
    rows = min(step_tokens or TILE_ROWS, TILE_ROWS)
    num_pages = -(-rows // BLOCK_TOKENS)
    cache = PagedKv(cache_spec.without_windows(), num_pages)
    workspace = backend.workspace(Capacity(rows, rows, sequences=1, samples=1))

    for value in backend.program.inputs:  # as for text
        workspace.view(value).zero_()
    one_token = trial_batch(cache_spec.layout, Entry([0], 0, [0], SamplingParams()))
    step = partial(run_whole, backend, workspace, one_token)
    steps: list[float] = []
    deadline = time.perf_counter() + _STEP_SECONDS
    while len(steps) < 2 or (len(steps) < 20 and time.perf_counter() < deadline):
        steps.append(_core_seconds(partial(step, cache.tensor), pool))

    # Different tokens, since equal ones would all choose the same experts.
    tokens = [index % backend.program.output.width for index in range(rows)]
    # The context is the tokens' own pages over and over, so that it takes no memory.
    table = [index % num_pages for index in range(_CONTEXT // BLOCK_TOKENS + num_pages)]
    workspace.load(trial_batch(cache_spec.layout, Entry(tokens, _CONTEXT, table)), cache.tensor)
    rates: dict[StageKind, list[float]] = {StageKind.ROWS: [], StageKind.ATTENTION: []}
    deadline = time.perf_counter() + _LAYERS_SECONDS
    for stage in backend.plan.stages:
        has_enough = len(rates[StageKind.ROWS]) > _LEAST_LAYERS and time.perf_counter() > deadline
        if (has_enough and rates[StageKind.ATTENTION]) or stage.kind is StageKind.SAMPLES:
            break
        run = partial(workspace.run, stage.ops, range(rows), range(backend.program.kv_heads))
        rates[stage.kind].append(_core_seconds(run, pool) / _flops(backend, stage, rows))

    per_linear_flop, per_attention_flop = map(_lower_quartile, rates.values())
    plan = backend.plan if step_tokens else backend.plan.without_shared_layers()
    guess = guess_from_rates(backend.program, plan, min(steps), per_linear_flop, per_attention_flop)
    if step_tokens:  # each of its steps counts the fixed term, which the timed rows included
        guess = guess._replace(linear=max(guess.linear - guess.fixed / rows, guess.linear / 2))
    return Speedometer(guess, pool.width)


def tower_guess(tile_flops: Cost, decoder: Backend, decoder_cost: Cost) -> Cost:
    """Estimates a tile's core-seconds from the decoder's, as if a flop took as long in both."""
    per_flop = decoder_cost.linear / flops(decoder.program, decoder.plan).linear
    return Cost(decoder_cost.fixed, per_flop * tile_flops.linear, per_flop * tile_flops.squared)


def _lower_quartile(timings: list[float]) -> float:
    """Leans to the fast side, since a node that looks slow gets no work to prove otherwise."""
    return sorted(timings)[len(timings) // 4]


def _core_seconds(work: Callable[[], None], pool: _native.Pool) -> float:
    cores = pool.width()
    used = time.process_time()
    started = time.perf_counter()
    work()
    on_the_clock = (time.perf_counter() - started) * max(cores, pool.width())
    # CPU time leaves out what other processes, which are starting too, took of the cores.
    return min(on_the_clock, time.process_time() - used or on_the_clock)


def _flops(backend: Backend, stage: Stage, rows: int) -> float:
    """Counts a stage's arithmetic for the timed tokens."""
    total = 0.0
    for index in stage.ops:
        cost = cost_of(backend.program.instructions[index])
        keys = min(_CONTEXT + rows / 2, cost.window or _CONTEXT + rows)
        total += rows * (2 * cost.weights * cost.used_share + cost.pair_flops * keys)
        total += rows * cost.state_flops
    return max(total, 1)
