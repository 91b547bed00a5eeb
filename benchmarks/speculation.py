"""One stream's speed with and without speculative decoding, on quotation and on free prose."""

import argparse
import json
import re
import statistics
from typing import Any

import httpx

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server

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


def prompts(model: str) -> dict[str, list[int]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = {}
    for name, (request, start, _) in _TASKS.items():
        chat = [{"role": "user", "content": request}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        encoded[name] = tokenizer.encode(f"{text}{start}", add_special_tokens=False)
    return encoded


def counted(server: Server, name: str) -> float:
    page = httpx.get(f"http://{server.address}/metrics", trust_env=False).text
    return sum(map(float, re.findall(rf"^vllm:spec_decode_num_{name}_total\S* (.*)", page, re.M)))


def compare(
    servers: list[Server], prompt: list[int], fields: dict[str, Any], tokens: int, runs: int
) -> dict[str, Any]:
    """The servers take turns, so that a drift in the machine's speed falls on both."""
    for server in servers:
        server.complete(prompt)  # from here on the prompt is cached
    before = {name: counted(servers[1], name) for name in ("draft_tokens", "accepted_tokens")}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--config", default=json.dumps({"method": "ngram"}))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS))
    args, flags = parser.parse_known_args()  # the rest are for both servers

    tasks = prompts(args.model)
    flags = ["--prefill-nodes=0", "--kv-cache-memory-bytes=1G", *flags]
    with (
        kvrelay_server(args.model, *flags) as plain,
        kvrelay_server(args.model, *flags, f"--speculative-config={args.config}") as fast,
    ):
        results = [
            report.show(
                {"task": name}
                | compare([plain, fast], tasks[name], _TASKS[name][2], args.tokens, args.runs)
            )
            for name in args.tasks
        ]
    report.save("speculation", results)


if __name__ == "__main__":
    main()
