"""`kvrelay serve` under mixed load for a long time: does a fixed probe drift, or memory grow?"""

import argparse
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server, random_prompt

CLIENTS, LOOKS = 4, 20
# The caches are small, so that they are full, and evicting, from the first minutes on.
FLAGS = ["--dtype=float32", "--kv-cache-memory-bytes=128M", "--max-model-len=1024"]
PROBE = list(range(2000, 2150))


def client(server: Server, seed: int, stop: threading.Event) -> int:
    """Half of its prompts begin with its document, and it leaves a quarter of its requests."""
    rng, document, count = random.Random(seed), random_prompt(256), 0
    while not stop.is_set():
        prompt = rng.choice([[], document]) + random_prompt(rng.choice([8, 40, 200]))
        if rng.random() < 0.25:
            with server.unread(prompt, 200):
                time.sleep(rng.uniform(0, 1))
        else:
            server.complete(prompt, max_tokens=rng.randint(1, 24), temperature=1, logprobs=2)
        count += 1
    return count


def probe(server: Server, salt: str) -> tuple[list[str], list[float]]:
    answer = server.complete(PROBE, max_tokens=24, logprobs=0, cache_salt=salt)
    logprobs = answer.body["choices"][0]["logprobs"]
    return logprobs["tokens"], logprobs["token_logprobs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--minutes", type=float, default=20)
    args = parser.parse_args()

    rows, stop = [], threading.Event()
    with kvrelay_server(args.model, *FLAGS) as server, ThreadPoolExecutor(CLIENTS) as pool:
        (tokens, logprobs), began = probe(server, ""), time.monotonic()
        clients = [pool.submit(client, server, seed, stop) for seed in range(CLIENTS)]
        try:
            for look in range(1, LOOKS + 1):
                time.sleep(max(0, began + 60 * args.minutes * look / LOOKS - time.monotonic()))
                now, values = probe(server, uuid.uuid4().hex if look % 2 else "")
                drift = max(abs(a - b) for a, b in zip(values, logprobs, strict=True))
                row = {"minute": (time.monotonic() - began) / 60, "same_tokens": now == tokens}
                rows.append(report.show(row | {"logprob_drift": drift, "pss_mb": server.pss_mb()}))
        finally:
            stop.set()
        rows.append(report.show({"requests": sum(each.result() for each in clients)}))
    report.save("soak", rows)


if __name__ == "__main__":
    main()
