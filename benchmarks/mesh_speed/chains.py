"""The first token of a long prompt from two prefill nodes of one core each, and from one of them.

`namespaces` puts each node on a link of its own, and needs root.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from benchmarks.lib import report
from benchmarks.lib.background import busy_loop
from benchmarks.lib.client import Server, kvrelay_node, kvrelay_router, random_prompt
from benchmarks.link.namespaces import inside, limit_rate, star, star_address
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

TARGET_GAINS = {"equal": 1.7, "half-speed": 1.3, "namespaces": 1.6}
_SURVEY_SECONDS = 1.5  # in which a new router has its nodes time a fast link


class Nodes(NamedTuple):
    model: str
    prefills: list[str]
    decode: str

    @contextmanager
    def router(self, prefills: Sequence[str]) -> Iterator[Server]:
        with kvrelay_router(self.model, prefills, self.decode, "--disaggregate=always") as router:
            time.sleep(_SURVEY_SECONDS)
            yield router


@contextmanager
def start_nodes(args: argparse.Namespace) -> Iterator[Nodes]:
    flags = [f"--max-model-len={args.tokens + 32}", "--no-enable-prefix-caching", "--insecure"]
    flags += [f"--quantization={args.quantization}"] if args.quantization else []
    with ExitStack() as stack:
        prefills = []
        for index, cpu in enumerate(sorted(os.sched_getaffinity(0))[:2]):
            host = star_address(index) if args.spokes else "127.0.0.1"
            under = inside(args.spokes[index]) if args.spokes else []
            node = kvrelay_node(
                "prefill", args.model, f"--cpus={cpu}", *flags, host=host, under=under
            )
            prefills.append(stack.enter_context(node))
        decode = stack.enter_context(kvrelay_node("decode", args.model, *flags))
        yield Nodes(args.model, prefills, decode)


def first_token(router: Server, args: argparse.Namespace) -> dict[str, float]:
    answers = [router.complete(random_prompt(args.tokens)) for _ in range(args.turns)]
    chains = [each.headers["x-kvrelay-prefill-chain"].split(",") for each in answers]
    return {
        "links": min(map(len, chains)),
        "ttft_s": statistics.median(each.seconds for each in answers),
        "predicted_s": statistics.median(each.predicted_seconds for each in answers),
    }


def compare(nodes: Nodes, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The chain comes first, so that it is cut by the nodes' first guesses of their speeds."""

    def row(case: str, chained: dict[str, float]) -> dict[str, Any]:
        gain = alone["ttft_s"] / chained["ttft_s"]
        return {"case": case, **chained, "gain": gain, "target": TARGET_GAINS[case]}

    with nodes.router(nodes.prefills) as both, nodes.router(nodes.prefills[:1]) as first:
        chained = first_token(both, args)
        alone = first_token(first, args)
        yield {"case": "one node", **alone}
        yield row("namespaces" if args.spokes else "equal", chained)
        if "half-speed" in args.cases and not args.spokes:
            with busy_loop(sorted(os.sched_getaffinity(0))[1]):
                with nodes.router(nodes.prefills[1:]) as second:
                    for _ in range(4):  # from which it learns that it is slow
                        second.complete(random_prompt(args.tokens // 16))
                yield row("half-speed", first_token(both, args))


def on_a_slow_link(nodes: Nodes, args: argparse.Namespace) -> dict[str, Any]:
    """Asks a new router for its first route, and does not wait for the token."""

    def is_timed(router: Server) -> bool:
        links = [node["link_token_seconds"] for node in router.nodes() if node["role"] == "prefill"]
        return all(each and min(each.values()) > 0.02 for each in links)

    for spoke in args.spokes:
        limit_rate(spoke, megabits=1)
    with nodes.router(nodes.prefills) as router:
        while not is_timed(router):
            time.sleep(0.2)
        chain = router.route_of(random_prompt(args.tokens // 3))["x-kvrelay-prefill-chain"]
    return {"case": "1 Mb/s", "links": len(chain.split(",")), "target": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--quantization")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--cases", nargs="+", choices=TARGET_GAINS, default=list(TARGET_GAINS))
    parser.add_argument(
        "--spokes", nargs=2, help=argparse.SUPPRESS
    )  # given once it runs in the hub
    args = parser.parse_args()

    if args.spokes or set(args.cases) != {"namespaces"}:
        with start_nodes(args) as nodes:
            rows = [report.show(row) for row in compare(nodes, args)]
            if args.spokes:
                rows.append(report.show(on_a_slow_link(nodes, args)))
        report.save("chains_in_namespaces" if args.spokes else "chains", rows)
    if "namespaces" in args.cases and not args.spokes:
        folder = Checkpoint.find(args.model, weights=True).folder  # there is no network inside
        with star(2, megabits=1000) as (hub, spokes):
            again = [sys.executable, "-m", "benchmarks.chains", *sys.argv[1:], f"--model={folder}"]
            subprocess.run([*inside(hub), *again, "--spokes", *spokes], check=True)


if __name__ == "__main__":
    main()
