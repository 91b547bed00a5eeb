"""Takes a whole prompt through one layer before the next, a short piece of work at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from engine.graph.backend import Backend, Capacity, Workspace
from engine.graph.batch import BASE_MODEL, Batch, Entry
from engine.graph.cache_layout import StateSlots
from engine.graph.plan import Stage, StageKind
from engine.graph.program import Program

TILE_ROWS = 384
# Many threads take several tiles at once, so that each has enough weights for the rows it fetches.
_THREADS_PER_TILE = 4
_MOST_TILES = 4
# Query-key pairs in a piece of attention, for each thread: enough tiles that the wait for the last
# one is small, and few enough to keep a piece well under a second.
_PAIRS_PER_THREAD = 12_000_000
# A thread lays out each key once for up to this many queries, so it should get no fewer.
_TILE_QUERIES = 384


class Progress(NamedTuple):
    layers: int  # whose KV or state is complete
    share: float  # of the pass, roughly
    needs: int  # layers whose KV or state from before the tokens the next piece may read


def full_pass(
    backend: Backend,
    tokens: Sequence[int],
    first: int,
    kv: Tensor,
    slot: int,
    threads: int,
    adapter: int = BASE_MODEL,
    *,
    states: Tensor | None = None,
    state_slots: StateSlots | None = None,
    fill_inputs: Callable[[Workspace], None] | None = None,
) -> Iterator[Progress]:
    """Adds `tokens` to a slot of the static cache, which holds the `first` before them.

    It owns its activations, so it can rest at any yield. A program that takes pictures' features
    needs `fill_inputs`, even for a prompt of text alone.
    """
    count = len(tokens)
    program = backend.program
    workspace = backend.workspace(
        Capacity(count, min(count, piece_rows(threads)), sequences=1, samples=0)
    )
    if program.inputs:
        assert fill_inputs, "the program has inputs"
        fill_inputs(workspace)
    entry = Entry(tokens, first, [slot], state=state_slots, adapter=adapter)
    workspace.load(Batch([entry], states=states), kv)
    # The last layer's KV is all that is wanted of it.
    stages = backend.plan.stages
    last = next(i for i, stage in enumerate(stages) if stage.stores == program.cache.num_layers)
    layers = 0
    for index, stage in enumerate(stages[: last + 1]):
        pieces = stage_pieces(stage, count, first + count, program, threads)
        for done, (rows, heads) in enumerate(pieces, 1):
            workspace.run(stage.ops, rows, heads)
            needs = stage.needs
            if done == len(pieces):
                layers = stage.stores
                needs = stages[index + 1].needs if index < last else layers
            yield Progress(layers, (index + done / len(pieces)) / (last + 1), needs)


def stage_pieces(
    stage: Stage, rows: int, keys: int, program: Program, threads: int
) -> list[tuple[range, range]]:
    """Cuts a stage into short pieces of work, each of which is some rows and some KV heads."""
    heads = program.kv_heads
    if stage.kind is StageKind.ROWS:
        return [(tile, range(heads)) for tile in _cut(rows, piece_rows(threads))]
    group = program.instructions[stage.ops.start].args["queries"].width // (
        heads * program.head_dim
    )
    tiles = max(1, _PAIRS_PER_THREAD // keys // _TILE_QUERIES) * threads
    most = max(1, tiles * _TILE_QUERIES // group)  # rows of one KV head that a piece takes
    if rows <= most:
        return [(range(rows), some) for some in _cut(heads, most // rows)]
    return [(part, range(head, head + 1)) for head in range(heads) for part in _cut(rows, most)]


def piece_rows(threads: int) -> int:
    """Returns the most rows that a piece takes outside attention."""
    return TILE_ROWS * min(-(-threads // _THREADS_PER_TILE), _MOST_TILES)


def _cut(count: int, most: int) -> list[range]:
    return [range(start, min(start + most, count)) for start in range(0, count, most)]
