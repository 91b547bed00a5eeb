"""KV between two network namespaces: at full speed, and on a link of 100 Mb/s. Needs root."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.lib import report
from benchmarks.lib.bare_stream import bare_stream
from benchmarks.lib.client import Answer, Server, kvrelay_node, kvrelay_router, random_prompt
from benchmarks.link.namespaces import FAR, inside, limit_rate, namespaces
from kvrelay.internal.checkpoint.checkpoint import Checkpoint


@contextmanager
def mesh(model: str, far: list[str], *prefill_flags: str) -> Iterator[Server]:
    """The decode node keeps no prefixes, so all of a prompt's KV crosses each time."""
    last = f"--cpus={max(os.sched_getaffinity(0))}"
    with (
        kvrelay_node(
            "prefill", model, "--insecure", *prefill_flags, host=FAR, under=far
        ) as prefill,
        kvrelay_node("decode", model, last, "--no-enable-prefix-caching") as decode,
        kvrelay_router(model, [prefill], decode, "--disaggregate=always") as router,
    ):
        yield router


def transfer(router: Server, prompt: list[int]) -> tuple[Answer, int, float]:
    """The answer, the bytes of KV, and the seconds of transfer after the prefill had ended."""
    before = router.nodes()[-1]
    answer = router.complete(prompt)
    time.sleep(0.3)  # for the status
    after = router.nodes()[-1]
    size, seconds = (
        after[name] - before[name] for name in ("kv_bytes", "exposed_transfer_seconds")
    )
    return answer, size, seconds


def full_speed(model: str, far: list[str]) -> dict[str, Any]:
    prompt, ours, bare = random_prompt(8001), [], []
    with mesh(model, far) as router, bare_stream(FAR, far) as bare_seconds:
        transfer(router, prompt)  # from now on the prefill node only sends
        for _ in range(9):
            _, size, seconds = transfer(router, prompt)
            ours.append(size / seconds / 1e6)
            bare.append(size / bare_seconds(size) / 1e6)
    kv, plain = statistics.median(ours), statistics.median(bare)
    return {"kv_mb_per_s": kv, "bare_mb_per_s": plain, "ratio": kv / plain}


def slow_link(model: str, far: list[str], *flags: str) -> dict[str, Any]:
    with mesh(model, far, *flags) as router:
        transfer(router, random_prompt(2048))  # from which the nodes learn the link
        answer, size, seconds = transfer(router, random_prompt(4096))
    return {
        "prefill_flags": " ".join(flags),
        "kv_mb": size / 1e6,
        "ttft_s": answer.seconds,
        "predicted_s": answer.predicted_seconds,
        "left_after_prefill_s": seconds,
        "share": seconds / answer.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--far", help=argparse.SUPPRESS)  # given once it runs in the near one
    args = parser.parse_args()

    if not args.far:
        folder = Checkpoint.find(args.model, weights=True).folder  # there is no network inside
        with namespaces() as (far, near):
            again = [sys.executable, "-m", "benchmarks.link", f"--model={folder}", f"--far={far}"]
            subprocess.run([*inside(near), *again], check=True)
        return
    under = inside(args.far)
    rows = [report.show(full_speed(args.model, under))]
    limit_rate(args.far, megabits=100)
    for flags in ([f"--cpus={min(os.sched_getaffinity(0))}"], [], ["--kv-wire-dtype=int8"]):
        rows.append(report.show(slow_link(args.model, under, *flags)))
    report.save("link", rows)


if __name__ == "__main__":
    main()
