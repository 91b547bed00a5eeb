"""What a new user meets on `kvrelay serve` with no flags: its predictions, and a chat that starts
0.4 s after a long prompt.
"""

import argparse
import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.lib import report
from benchmarks.lib.client import Answer, Arrivals, Server, kvrelay_server, random_prompt

TARGETS = {"first_error": 0.25, "median_error": 0.08, "smooth_share": 0.9}
SMOOTH = 5  # the most times its quiet gap that the chat's worst gap may be
LENGTHS = (100, 300, 1000, 2000, 100, 300, 1000, 600, 3000)
_CHAT_TOKENS = 32
_PAUSE_SECONDS = 0.7  # in which the statuses catch up, and lent cores return


def error_of(answer: Answer) -> float:
    return abs(answer.predicted_seconds - answer.seconds) / answer.seconds


def predictions(server: Server, tokens: int) -> dict[str, Any]:
    answers = []
    for length in (tokens, *(each * tokens // 2000 for each in LENGTHS)):
        time.sleep(_PAUSE_SECONDS)
        answers.append(server.complete(random_prompt(length)))
    first, *rest = answers
    return {
        "first_ttft_s": first.seconds,
        "first_predicted_s": first.predicted_seconds,
        "first_error": error_of(first),
        "median_error": statistics.median(map(error_of, rest)),
        "worst_error": max(map(error_of, rest)),
    }


def quiet_gap(server: Server) -> float:
    """Returns the time for each token, though several may travel in one chunk."""
    (began, first), *_, (ended, last) = server.stream(random_prompt(_CHAT_TOKENS), 100, [])
    return (ended - began) / (last - first)


def trial(server: Server, tokens: int, quiet: float) -> dict[str, Any]:
    chat: Arrivals = []
    stop = threading.Event()
    time.sleep(_PAUSE_SECONDS)
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(server.complete, random_prompt(tokens))
        time.sleep(0.4)
        began = time.perf_counter()
        chatting = pool.submit(server.stream, random_prompt(_CHAT_TOKENS), 4000, chat, stop)
        answer = long.result()
        while len(chat) < 2 and not chatting.done():
            time.sleep(0.01)
        stop.set()
        chatting.result()
    worst = max(later - earlier for (earlier, _), (later, _) in itertools.pairwise(chat))
    return {
        "long_prompt_on": answer.headers["x-kvrelay-prefill"],
        "chat_ttft_ms": 1e3 * (chat[0][0] - began),
        "worst_gap_ms": 1e3 * worst,
        "times_quiet_gap": worst / quiet,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.replace("\n", " "))
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=10)
    args = parser.parse_args()

    with kvrelay_server(args.model) as server:
        rows = [report.show(predictions(server, args.tokens))]
        quiet = quiet_gap(server)
        trials = [report.show(trial(server, args.tokens, quiet)) for _ in range(args.trials)]
    smooth = sum(each["times_quiet_gap"] <= SMOOTH for each in trials) / max(len(trials), 1)
    summary = {"quiet_gap_ms": 1e3 * quiet, "smooth_share": smooth, "targets": TARGETS}
    report.save("default_route", [*rows, *trials, report.show(summary)])


if __name__ == "__main__":
    main()
