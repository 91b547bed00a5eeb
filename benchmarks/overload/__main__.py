"""`kvrelay serve` with a burst that is mostly cancelled, and at ten times the rate it bears.

With --rows, it measures instead what one greedy client does to the others, and fails if a row
misses a target.
"""

import argparse
import sys

from benchmarks.lib import report
from benchmarks.overload import bursts, bystanders
from benchmarks.overload.greedy import ROWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--seconds", type=int, default=120, help="of the flood")
    parser.add_argument("--rows", nargs="+", choices=["all", *ROWS])
    args = parser.parse_args()
    if not args.rows:
        report.save("overload", bursts.measure(args.model, args.seconds))
        return
    rows = bystanders.measure(args.model, list(ROWS) if "all" in args.rows else args.rows)
    report.save("overload_rows", rows)
    if missed := [row["row"] for row in rows if row["missed"]]:
        sys.exit(f"Missed a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
