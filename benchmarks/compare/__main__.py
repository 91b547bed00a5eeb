"""Times kvrelay and its peers in one run, in turns, on the same cores."""

import argparse
import re

from benchmarks.compare.ceilings import Ceilings
from benchmarks.compare.engines import Engines, add_peer_flags
from benchmarks.compare.plan import PlannedRow, add_row_flags, plan
from benchmarks.compare.suites import INT8_KV
from benchmarks.compare.table import Result, is_met, markdown
from benchmarks.lib import report
from benchmarks.lib.turns import compare
from kvrelay.internal.checkpoint.checkpoint import Checkpoint


def measure(planned: PlannedRow, engines: Engines) -> Result:
    row = planned.row
    contenders = {instance.contender: engines.get(instance) for instance in planned.instances}
    ceilings = Ceilings.measure()  # for each row, since a shared machine drifts
    result: Result = {"row": planned.name}
    result |= compare(row.work, row.ours, contenders, planned.turns)
    own_file = engines.weights_path(planned.instances[0])
    checkpoint = Checkpoint.find(own_file or planned.model, weights=False)
    ceiling = ceilings.tokens_per_second(checkpoint, row.work, int8_kv=row.ours == INT8_KV)
    result["target"] = row.target
    result["target_share"] = row.target_share
    result["share_of_ceiling"] = result["kvrelay"] / ceiling
    result["met"] = is_met(result)
    return result | ceilings._asdict()


def run(suite: str, rows: list[PlannedRow], engines: Engines, earlier: list[Result]) -> None:
    """Saves after each row. A row that is run again takes the place of its earlier result."""
    results = {result["row"]: result for result in earlier if "row" in result}
    try:
        for index, planned in enumerate(rows):
            engines.stop(keep=[instance for each in rows[index:] for instance in each.instances])
            results[planned.name] = report.show(measure(planned, engines))
            report.save(suite, list(results.values()))
    finally:
        engines.stop()
        if results:
            print(f"\n{markdown(list(results.values()))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_flags(parser)
    add_peer_flags(parser)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--append", action="store_true", help="keep the suite's saved rows")
    parser.add_argument("--list", action="store_true", help="print what would run, and end")
    args = parser.parse_args()

    engines = Engines(args)
    try:
        rows = plan(args, engines)
    except (ValueError, re.error) as error:
        parser.error(str(error))
    if not args.list:
        run(args.suite, rows, engines, report.load(args.suite) if args.append else [])
        return
    for planned in rows:
        names = (" ".join(instance.contender).strip() for instance in planned.instances)
        print(f"{planned.name}\n    {planned.turns} x ({', '.join(names)})")


if __name__ == "__main__":
    main()
