"""Decoding with and without speculation, by two servers that take turns.

By default it times n-grams on quotation and on free prose. With --draft it times a draft model on
everyday chat, for one stream and for 16.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server
from benchmarks.lib.contenders import decode_rate

_PASSAGE = (
    "The ferry leaves the north pier at a quarter past six, unless the wind is from the east. "
    "Passengers with bicycles should board first and lash them to the rail behind the wheelhouse. "
    "The crossing takes fifty minutes in summer, and rather longer when there is ice in the sound. "
    "Tea is sold on the lower deck, where the benches are heated by the engine. On the island a "
    "bus meets every sailing, and calls at the school, the lighthouse and both of the farms. "
    "Anyone who misses the last boat can ask for a bed at the harbour office, which keeps two "
    "rooms for the purpose and charges nothing for the first night."
)
_CODE = """def summarise(orders, prices):
    totals = {}
    for order in orders:
        if order.cancelled or not order.items:
            continue
        amount = sum(prices[item.code] * item.count for item in order.items)
        if order.coupon is not None:
            amount -= min(order.coupon.value, amount)
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [f"{name}: {amount:.2f}" for name, amount in ranked if amount > 0]
"""
_WARM = {"temperature": 0.8, "seed": 1}
# Each task's request, how its answer begins, and its settings. A small model needs that start.
_TASKS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "quote": (f"Repeat this notice word for word.\n\n{_PASSAGE}", "The ferry leaves", {}),
    "edit": (f"Rename this function to report.\n\n{_CODE}", "def report(", {}),
    "story": ("Write a long story about a lighthouse keeper.", "", _WARM),
    "essay": ("Explain at length why the seasons change.", "", _WARM),
}
_QUESTIONS = [
    "How do vaccines work?",
    "Can you suggest a simple dinner that I could cook tonight?",
    "My laptop has become slow. What should I check first?",
    "Write a friendly message that invites my neighbours to a barbecue.",
    "What are the pros and cons of renting a home instead of buying one?",
    "How should I prepare for my first job interview?",
]
_COUNTS = ("draft_tokens", "accepted_tokens")
_WEIGHTS = {"16-bit": [], "int8": ["--quantization=int8"], "int4": ["--quantization=int4"]}
# The least that a draft model should multiply the speed by.
_CHAT_TARGETS = {"16-bit": 1.9, "int8": 1.6}
_BATCH_TARGET = 0.97
_BATCH_STREAMS = 16
_BATCH_TOKENS = 32
_BATCH_PROMPT_TOKENS = 4  # so few that the streams begin almost together


def encode(server: Server, **body: Any) -> list[int]:
    reply = httpx.post(f"http://{server.address}/tokenize", json=body, trust_env=False)
    return list(reply.raise_for_status().json()["tokens"])


def chat_prompt(server: Server, request: str, start: str = "") -> list[int]:
    """Returns the tokens of a request, and of the start of its answer."""
    prompt = encode(server, messages=[{"role": "user", "content": request}])
    return prompt + (encode(server, prompt=start, add_special_tokens=False) if start else [])


def counted(server: Server, name: str) -> float:
    page = httpx.get(f"http://{server.address}/metrics", trust_env=False).text
    return sum(map(float, re.findall(rf"^vllm:spec_decode_num_{name}_total\S* (.*)", page, re.M)))


def compare(
    servers: list[Server], prompt: list[int], fields: dict[str, Any], tokens: int, runs: int
) -> dict[str, Any]:
    """The servers take turns, so that a drift in the machine's speed falls on both."""
    for server in servers:
        server.complete(prompt)  # from here on the prompt is cached
    before = {name: counted(servers[1], name) for name in _COUNTS}
    pairs = [
        [server.complete(prompt, max_tokens=tokens, **fields) for server in servers]
        for _ in range(runs)
    ]
    plain, fast = ([answer.seconds for answer in each] for each in zip(*pairs, strict=True))
    ratios = [one / other for one, other in zip(plain, fast, strict=True)]
    # Every run does the same work, so the fastest is the one that others disturbed least.
    return {
        "plain_tokens_per_s": tokens / min(plain),
        "speculative_tokens_per_s": tokens / min(fast),
        "speedup_of_best": min(plain) / min(fast),
        "speedup_of_pairs": [min(ratios), statistics.median(ratios), max(ratios)],
        **{name: (counted(servers[1], name) - n) / runs for name, n in before.items()},
        "same_text": len({a.body["choices"][0]["text"] for pair in pairs for a in pair}) == 1,
    }


def compare_chats(
    servers: list[Server], questions: Sequence[str], tokens: int, **fields: Any
) -> dict[str, Any]:
    """Times answers from their first token on, which includes the draft model's catching up."""
    before = {name: counted(servers[1], name) for name in _COUNTS}
    prompts = [chat_prompt(servers[0], question) for question in questions]
    pairs = [
        [decode_rate([server.stream(prompt, tokens, [], **fields)]) for server in servers]
        for prompt in prompts
    ]
    return _summary(pairs) | {name: counted(servers[1], name) - n for name, n in before.items()}


def compare_batches(servers: list[Server], runs: int) -> dict[str, Any]:
    """Times many streams, each of which goes on from a few words of prose."""
    before = {name: counted(servers[1], name) for name in _COUNTS}
    prose = encode(servers[0], prompt=_PASSAGE)
    starts = range(0, _BATCH_STREAMS * _BATCH_PROMPT_TOKENS, _BATCH_PROMPT_TOKENS)
    prompts = [prose[start : start + _BATCH_PROMPT_TOKENS] for start in starts]

    def rate(server: Server) -> float:
        with ThreadPoolExecutor(len(prompts)) as pool:
            streams = pool.map(lambda prompt: server.stream(prompt, _BATCH_TOKENS, []), prompts)
            return decode_rate(list(streams))

    pairs = [[rate(server) for server in servers] for _ in range(runs)]
    return _summary(pairs) | {name: counted(servers[1], name) - n for name, n in before.items()}


def _summary(pairs: list[list[float]]) -> dict[str, Any]:
    """Sums up turns of equally many tokens. A pair is the plain rate, and then the other."""
    plain, fast = (statistics.harmonic_mean(rates) for rates in zip(*pairs, strict=True))
    ratios = [other / one for one, other in pairs]
    return {
        "plain_tokens_per_s": plain,
        "speculative_tokens_per_s": fast,
        "speedup": fast / plain,
        "speedup_of_pairs": [min(ratios), statistics.median(ratios), max(ratios)],
    }


@contextmanager
def both_servers(model: str, config: str, flags: Sequence[str]) -> Iterator[list[Server]]:
    with (
        kvrelay_server(model, *flags) as plain,
        kvrelay_server(model, *flags, f"--speculative-config={config}") as fast,
    ):
        yield [plain, fast]


def ngram_rows(args: argparse.Namespace, flags: list[str]) -> Iterator[dict[str, Any]]:
    config = args.config or json.dumps({"method": "ngram"})
    flags = ["--prefill-nodes=0", "--kv-cache-memory-bytes=1G", *flags]
    with both_servers(args.model, config, flags) as servers:
        for name in args.tasks:
            request, start, fields = _TASKS[name]
            prompt = chat_prompt(servers[0], request, start)
            row = compare(servers, prompt, fields, args.tokens or 128, args.runs or 7)
            yield {"task": name} | row


def draft_model_rows(args: argparse.Namespace, flags: list[str]) -> Iterator[dict[str, Any]]:
    config = json.dumps({"model": args.draft} | json.loads(args.config or "{}"))
    tokens = args.tokens or 64
    for weights in args.weights:
        with both_servers(args.model, config, [*_WEIGHTS[weights], *flags]) as servers:
            row = compare_chats(servers, _QUESTIONS, tokens)
            yield {"task": "chat", "weights": weights, "target": _CHAT_TARGETS.get(weights)} | row
            row = compare_chats(servers, _QUESTIONS[:3], tokens, **_WARM)
            yield {"task": "chat at temperature 0.8", "weights": weights} | row
            row = compare_batches(servers, args.runs or 2)
            task = f"{_BATCH_STREAMS} streams"
            yield {"task": task, "weights": weights, "target": _BATCH_TARGET} | row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--draft", help="a draft model for --model")
    parser.add_argument("--config", help="--speculative-config, or with --draft its other keys")
    parser.add_argument("--tokens", type=int, help="of an answer: 128, or 64 with --draft")
    parser.add_argument("--runs", type=int, help="of a task: 7, or with --draft 2 of 16 streams")
    parser.add_argument("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS))
    parser.add_argument("--weights", nargs="+", choices=_WEIGHTS, default=list(_CHAT_TARGETS))
    args, flags = parser.parse_known_args()  # the rest are for both servers

    rows = draft_model_rows(args, flags) if args.draft else ngram_rows(args, flags)
    results = [report.show(row) for row in rows]
    report.save("speculation_draft_model" if args.draft else "speculation", results)


if __name__ == "__main__":
    main()
