"""Tests and measures a card and its host, with random weights and no network, and writes a report.

It exits with 1 if a part fails or a target is missed. `--device cpu` tries the benchmark itself, on
tiny models, and judges no speed. The parts `amx` and `chain` need no card, and so no `--device`.
"""

import argparse
import os
import sys
import tempfile
import time
from importlib import metadata

import torch

from benchmarks.gpu.parts import PARTS, run_parts
from benchmarks.gpu.setup import Row, Setup
from benchmarks.lib import report
from tests.support import gpu_stand_in

_ON_THE_HOST = {"amx", "chain"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}. Default: all")
    parser.add_argument("--device", choices=("cuda", "xpu", "cpu"), default="host")
    parser.add_argument("--profile", action="store_true", help="list a step's costliest kernels")
    parser.add_argument("--seconds", type=float, default=590, help="when to stop. Default: 590")
    args = parser.parse_args()
    names, deadline = args.parts or PARTS, time.monotonic() + args.seconds
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if args.device == "host" and set(names) - _ON_THE_HOST:
        parser.error("every part but amx and chain needs --device")

    if args.device == "cpu":
        os.environ.update(gpu_stand_in.environment())

    rows = [report.show(_software())]
    with tempfile.TemporaryDirectory() as cache_dir:
        try:
            for row in run_parts(names, Setup(args.device, args.profile, cache_dir), deadline):
                rows.append(report.show(row))
        finally:
            report.save("gpu", rows)
    short = [row["what"] for row in rows if row.get("met") is False]
    sys.exit(f"Failed or missed: {'; '.join(short)}" if short else 0)


def _software() -> Row:
    triton = (each for each in metadata.distributions() if "triton" in each.name)
    versions = {each.name: each.version for each in triton}
    return {"what": "software", "torch": torch.__version__, **versions}


if __name__ == "__main__":
    main()
