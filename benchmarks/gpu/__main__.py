"""Measures the targets of decode on a GPU, with random weights and no network.

It exits with 1 if a part fails or a target is missed. `--device cpu` tries the benchmark itself, on
tiny models, and judges no speed. The part `amx` needs no card, and so no `--device`.
"""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

from benchmarks.gpu.setup import Setup, run_part

PARTS = ("bandwidth", "agreement", "gaps", "amx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}. Default: all")
    parser.add_argument("--device", choices=("cuda", "xpu", "cpu"), default="host")
    parser.add_argument("--profile", action="store_true", help="list a step's costliest kernels")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if args.device == "host" and set(args.parts) != {"amx"}:
        parser.error("every part but amx needs --device")

    short = []
    for name in args.parts or PARTS:
        # A process for each, which gives back the card's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                rows = process.submit(run_part, name, Setup(args.device, args.profile)).result()
                short += [row["what"] for row in rows if row.get("met") is False]
            except Exception:  # time on a card is dear, so the other parts still run
                traceback.print_exc()
                short.append(name)
    sys.exit(f"Failed or missed: {'; '.join(short)}" if short else 0)


if __name__ == "__main__":
    main()
