"""Settles from the command line which rows run, with which contenders, and for how many turns."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare.engines import DEFAULT_VARIANTS, Engines, Instance
from benchmarks.compare.suites import INT8_KV, SUITES, Row
from benchmarks.lib import report
from benchmarks.lib.turns import Contender


class PlannedRow(NamedTuple):
    name: str
    row: Row
    model: str
    instances: list[Instance]
    turns: int


def add_row_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", help="default: SmolLM2's 1.7B for `table` and `gguf`, else 135M")
    parser.add_argument("--small-model", default=report.SMOLLM2, help="for some rows of `table`")
    parser.add_argument("--runs", type=int, default=3, help="turns of each engine in a row")
    rows = parser.add_argument_group(
        "rows",
        "ROWS is a regular expression, searched for in the names that --list prints. "
        "All but --only can be repeated.",
    )
    rows.add_argument("--only", default="", metavar="ROWS")
    rows.add_argument("--turns", nargs=2, action="append", default=[], metavar=("ROWS", "COUNT"))
    rows.add_argument("--without", nargs=2, action="append", default=[], metavar=("ROWS", "PEER"))
    rows.add_argument(
        "--variant",
        nargs=3,
        action="append",
        default=[],
        metavar=("ROWS", "PEER", "'TYPE [OPTION...]'"),
        help="what {} stands for, and llama-bench's options, as in 'IQ4_XS -rtr -ub=1024'. "
        "Of a peer's variants, the fastest counts.",
    )


def plan(args: argparse.Namespace, engines: Engines) -> list[PlannedRow]:
    """Raises ValueError for a flag that would have no effect, and for a missing file."""
    rows = [_plan_row(row, args, engines) for row in SUITES[args.suite].rows]
    for pattern, *_ in ([args.only], *args.turns):
        if not any(re.search(pattern, each.name) for each in rows):
            raise ValueError(f"no row matches {pattern!r}")
    for pattern, peer, *_ in (*args.without, *args.variant):
        if not any(re.search(pattern, each.name) and peer in each.row.peers for each in rows):
            raise ValueError(f"no row that matches {pattern!r} has the peer {peer!r}")

    chosen = [each for each in rows if re.search(args.only, each.name)]
    paths = [engines.weights_path(instance) for each in chosen for instance in each.instances]
    if missing := sorted({path for path in paths if path and not Path(path).exists()}):
        raise ValueError(f"there is no {', '.join(missing)}")
    return chosen


def _plan_row(row: Row, args: argparse.Namespace, engines: Engines) -> PlannedRow:
    model = args.small_model if row.on_small_model else args.model or SUITES[args.suite].model
    name = f"{Path(model).name}: {row.work}"
    if row.ours == INT8_KV:
        name += f", {INT8_KV}"

    def given(flag: list[list[str]]) -> list[list[str]]:
        return [values for pattern, *values in flag if re.search(pattern, name)]

    contenders = [Contender(row.ours)]
    for peer in row.peers:
        if engines.has(peer) and [peer] not in given(args.without):
            variants = [variant for whose, variant in given(args.variant) if whose == peer]
            default = DEFAULT_VARIANTS.get(peer, {}).get(row.work.weights, "")
            contenders += [Contender(peer, variant) for variant in variants or [default]]
    instances = [Instance(contender, model, row.work.weights) for contender in contenders]
    turns = [args.runs, *(int(count) for (count,) in given(args.turns))]
    if turns[-1] < 1:
        raise ValueError("a row needs at least one turn")
    return PlannedRow(name, row, model, instances, turns[-1])
