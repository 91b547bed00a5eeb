"""Live chats while a long prompt arrives: the mesh beside single servers, and the picture of it."""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server, server
from benchmarks.lib.stall import CHATS, Stall, measure_stall
from benchmarks.live_chats.picture import draw
from launcher.placement.nodes import place_node
from launcher.placement.topology import read_topology

MESH, ONE_NODE = "kvrelay", "kvrelay --prefill-nodes 0"


def llama_command(program: str, gguf: str, batch: int) -> list[str]:
    slots, threads = CHATS + 1, len(place_node(read_topology()).cpus)
    options = {"-m": gguf, "-b": batch, "-np": slots, "-c": 8192 * slots, "-t": threads}
    options |= {"-fa": "on", "--cache-ram": 0, "--host": "127.0.0.1"}
    return [program, "--kv-unified", *(str(word) for option in options.items() for word in option)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="llama.cpp's server, built for this CPU")
    parser.add_argument("gguf", help="the same model, in F16")
    parser.add_argument("--batch", type=int, nargs="+", default=[16, 68], help="its -b")
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--picture", type=Path, default=Path("build/benchmarks/live-chats.png"))
    args = parser.parse_args()

    starts = {
        MESH: kvrelay_server(args.model),
        ONE_NODE: kvrelay_server(args.model, "--prefill-nodes=0"),
    }
    for batch in args.batch:
        command = llama_command(args.llama_server, args.gguf, batch)
        starts[f"llama.cpp -b {batch}"] = server(command, ready="listening on")
    runs: dict[str, list[Stall]] = {name: [] for name in starts}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(start) for name, start in starts.items()}
        for _ in range(args.runs):
            for name, each in servers.items():
                runs[name].append(stall := measure_stall(each))
                report.show({"server": name, **stall.figures()})

    def middle(stalls: list[Stall]) -> Stall:
        worst = [stall.figures()["worst_gap_ms"] for stall in stalls]
        return stalls[worst.index(statistics.median_high(worst))]

    print("Of each, the run with the median worst gap:")
    typical = {name: middle(stalls) for name, stalls in runs.items()}
    rows = [report.show({"server": name, **stall.figures()}) for name, stall in typical.items()]
    report.save("live_chats", rows)
    draw({name: stall for name, stall in typical.items() if name != ONE_NODE}, args.picture)


if __name__ == "__main__":
    main()
