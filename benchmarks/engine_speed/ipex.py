"""Times `--kernels ipex` and the native kernels in turns. Run it in the ipex environment."""

import argparse
from contextlib import ExitStack

from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server
from benchmarks.lib.contenders import Work, over_http
from benchmarks.lib.turns import Contender, compare

WORKS = (Work(2048), Work(128, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    with ExitStack() as stack:
        servers = {}
        for name, kernels in {"one node": "auto", "ipex": "ipex"}.items():
            # A whole prompt in one step, which suits torch's ops best.
            flags = ["--prefill-nodes=0", "--max-num-batched-tokens=2048", f"--kernels={kernels}"]
            started = over_http(kvrelay_server(args.model, *flags))
            servers[Contender(name)] = stack.enter_context(started)
        rows = [report.show(compare(work, "one node", servers, args.runs)) for work in WORKS]
    report.save("ipex", rows)


if __name__ == "__main__":
    main()
