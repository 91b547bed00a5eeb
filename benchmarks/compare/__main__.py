"""Times kvrelay and its peers in one run, in turns, on the same cores."""

import argparse
import sys
from contextlib import AbstractContextManager, ExitStack

from benchmarks.compare.ceilings import Ceilings
from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server, server
from benchmarks.lib.contenders import Measure, Work, llama_bench, over_http, worker
from benchmarks.lib.turns import Row, compare
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

ALL_PEERS = ("transformers", "llama.cpp", "openvino", "vllm")


SUITES = {
    "transformers": [
        Row(Work(8000), ("transformers",), 1.2, "one node"),
        Row(Work(128, 1), ("transformers",), 2.5, "one node"),
    ],
    "peers": [
        Row(Work(2048), ALL_PEERS, 1.4),
        Row(Work(8000), ALL_PEERS, 1.4),
        Row(Work(128, 1), ("llama.cpp",), 1.5),
        Row(Work(128, 1, "int4"), ("llama.cpp",), 1.5),
        Row(Work(4096, 1), ("llama.cpp",), 3),
        Row(Work(32, 16), ("openvino",), 1.5),
        Row(Work(32, 16, "int8"), ("openvino",), 1.5),
    ],
    "large": [Row(Work(1024), ALL_PEERS, 1), Row(Work(128, 1), ALL_PEERS, 1)],
    "experts": [Row(Work(1024), ("llama.cpp",), 2.5), Row(Work(128, 1), ("llama.cpp",), 1.4)],
}


def start(
    name: str, weights: str, folder: str, args: argparse.Namespace
) -> AbstractContextManager[Measure] | None:
    """None for a peer whose flag was not given."""
    if name in ("serve", "one node"):
        flags = [f"--load-format={args.load_format}"]
        flags += [] if weights == "16-bit" else [f"--quantization={weights}"]
        flags += [] if name == "serve" else ["--prefill-nodes=0"]
        return over_http(kvrelay_server(folder, *flags))
    if name == "transformers":
        return worker(sys.executable, "on_transformers.py", folder)
    if name == "llama.cpp" and args.llama_bench:
        program, gguf = args.llama_bench
        return llama_bench(program, gguf.format({"16-bit": "f16", "int4": "Q4_0"}[weights]))
    if name == "openvino" and args.openvino:
        python, exported = args.openvino
        return worker(python, "on_openvino.py", exported.format(weights.replace("16-bit", "fp16")))
    if name == "vllm" and args.vllm:
        python, dtype = args.vllm
        command = [python, "-m", "vllm.entrypoints.openai.api_server", "--host=127.0.0.1"]
        command += [f"--model={folder}", f"--dtype={dtype}", "--max-model-len=8192"]
        return over_http(server(command, ready="Application startup complete"))
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="rows whose name has this text")
    parser.add_argument("--llama-bench", nargs=2, metavar=("PROGRAM", "MODEL-{}.gguf"))
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER-{}"))
    parser.add_argument("--vllm", nargs=2, metavar=("PYTHON", "DTYPE"))
    args = parser.parse_args()

    checkpoint, results = Checkpoint.find(args.model, weights=True), []
    running: dict[tuple[str, str], Measure] = {}
    with ExitStack() as stack:
        for row in (each for each in SUITES[args.suite] if args.only in str(each.work)):
            keys = [(name, row.work.weights) for name in (row.ours, *row.peers)]
            for key in keys:
                if key not in running and (contender := start(*key, str(checkpoint.folder), args)):
                    running[key] = stack.enter_context(contender)
            ceilings = Ceilings.measure()  # for each row, since a shared machine drifts
            result = compare(row, {k[0]: running[k] for k in keys if k in running}, args.runs)
            share = result["kvrelay"] / ceilings.tokens_per_second(checkpoint, row.work)
            extras = {"target": row.target, "share_of_ceiling": share, **ceilings._asdict()}
            results.append(report.show(result | extras))
    report.save(args.suite, results)


if __name__ == "__main__":
    main()
