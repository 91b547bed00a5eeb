"""A picture's first token beside transformers and llama.cpp, and live chats meanwhile."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server, server
from benchmarks.lib.contenders import compute_threads
from benchmarks.lib.stall import measure_stall
from benchmarks.lib.turns import Contender, compare
from benchmarks.pictures.questions import Size, new_question

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The least ratio of each peer's time to kvrelay's.
LEAST_SPEEDUPS = {"transformers": 1.5, "llama.cpp": 1}
MOST_GAP_RATIO = 3
_WARM_UP = Size(2048, 64)  # has few tiles

# Takes messages, and returns the seconds to the first token, and the prompt's tokens.
Ask = Callable[[list[Any]], tuple[float, int]]


def ask_server(running: Server, messages: list[Any]) -> tuple[float, int]:
    answer = running.chat(messages)
    return answer.seconds, answer.body["usage"]["prompt_tokens"]


@contextmanager
def transformers(model: str) -> Iterator[Ask]:
    def ask(messages: list[Any]) -> tuple[float, int]:
        assert process.stdin and process.stdout
        print(json.dumps(messages), file=process.stdin, flush=True)
        seconds, tokens = json.loads(process.stdout.readline())
        return seconds, tokens

    module = f"{__package__}.on_transformers"
    command = [sys.executable, "-m", module, model, str(compute_threads())]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield ask


@contextmanager
def llama_cpp(program: str, gguf: str, mmproj: str, attention: str) -> Iterator[Ask]:
    files = ["--model", gguf, "--mmproj", mmproj]
    options = ["--threads", str(compute_threads()), "--flash-attn", attention, "--parallel", "1"]
    with server([program, *files, *options], ready="listening on") as running:
        yield partial(ask_server, running)


def first_tokens(asks: dict[Contender, Ask], size: Size, turns: int) -> dict[str, Any]:
    prompt_tokens = {}

    def pictures_a_second(contender: Contender, size: Size) -> float:
        seconds, prompt_tokens[contender.engine] = asks[contender](new_question(size))
        return 1 / seconds

    for ask in asks.values():
        ask(new_question(_WARM_UP))
    rates = compare(size, "kvrelay", {c: partial(pictures_a_second, c) for c in asks}, turns)
    row = {"picture": str(size), "prompt_tokens": prompt_tokens, "variants": rates["variants"]}
    row |= {f"{engine}_s": 1 / rates[engine] for engine in prompt_tokens}
    for peer in LEAST_SPEEDUPS.keys() & rates.keys():
        speedup = rates["kvrelay"] / rates[peer]
        row |= {f"times_{peer}": speedup, f"met_{peer}": speedup >= LEAST_SPEEDUPS[peer]}
    return row


def live_chat(ours: Server, size: Size) -> dict[str, Any]:
    messages = new_question(size)
    figures = measure_stall(ours, lambda: ours.chat(messages).seconds, chats=1).figures()
    ratio = figures["p99_gap_ms"] / figures["quiet_gap_ms"]
    return figures | {"p99_over_quiet": ratio, "met": ratio <= MOST_GAP_RATIO}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--size", type=Size.parse, default=Size(1600, 1200), help="WIDTHxHEIGHT")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--llama-cpp", nargs=3, metavar=("LLAMA_SERVER", "GGUF", "MMPROJ"), help="Adds that peer."
    )
    parser.add_argument("--flash-attn", nargs="+", default=["on", "off"], help="llama.cpp's.")
    args, serve_flags = parser.parse_known_args()
    with kvrelay_server(args.model, *serve_flags) as ours:
        with ExitStack() as peers:
            asks: dict[Contender, Ask] = {Contender("kvrelay"): partial(ask_server, ours)}
            asks[Contender("transformers")] = peers.enter_context(transformers(args.model))
            for attention in args.flash_attn if args.llama_cpp else ():
                program, gguf, mmproj = args.llama_cpp
                started = peers.enter_context(llama_cpp(program, gguf, mmproj, attention))
                asks[Contender("llama.cpp", f"--flash-attn {attention}")] = started
            rows = [report.show(first_tokens(asks, args.size, args.turns))]
        rows.append(report.show(live_chat(ours, args.size)))
    report.save("pictures", rows)


if __name__ == "__main__":
    main()
