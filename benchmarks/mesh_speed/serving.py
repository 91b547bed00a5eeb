"""`kvrelay serve` as a whole: its start, its memory, and live chats while a long prompt arrives."""

import argparse
import tempfile
import time
from typing import Any

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server
from benchmarks.lib.stall import LONG_PROMPT, measure_stall


def stall(server: Server) -> dict[str, Any]:
    alone = server.first_token_seconds(LONG_PROMPT)
    return measure_stall(server).figures() | {"ttft_alone_s": alone}


def memory(server: Server) -> dict[str, Any]:
    server.first_token_seconds(8000)
    return {"pss_mb_after_8000_tokens": server.pss_mb()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as cache:
        for start in ("first", "second"):  # the second finds the packed weights
            began = time.perf_counter()
            with kvrelay_server(args.model, f"--cache-dir={cache}") as server:
                results.append(report.show({f"{start}_start_s": time.perf_counter() - began}))
                if start == "first":  # before other requests have filled the prefix caches
                    results.append(report.show(memory(server)))
                else:
                    results += [report.show(stall(server)) for _ in range(args.runs)]
    report.save("serving", results)


if __name__ == "__main__":
    main()
