"""Tokens a second on texts of mixed length, and what a long ingest does to queries and memory."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.embeddings.contenders import FLAGS, Client, Peers, Rows, least_cosine
from benchmarks.embeddings.texts import Texts, mixed_texts
from benchmarks.lib.client import Server, kvrelay_server
from benchmarks.lib.turns import Contender, compare

ST = "sentence-transformers"
_TUNED = f"{ST} tuned"
RUNTIMES = ("onnxruntime", "openvino")
_BATCHES = (1, 8, 32)  # a peer goes on with its fastest
_QUERY = ["How does a query overtake an ingest?"]
_QUERY_GAP_SECONDS = 0.25


def speed(model: str, precision: str, peers: Peers, count: int, turns: int) -> dict[str, Any]:
    """Times every contender on the same texts, in turns.

    sentence-transformers runs with its defaults, which are float32 and batches of 32. It also runs
    tuned: with less padding, and unless float32 is asked for, in bfloat16 if the CPU has that.
    """
    texts = mixed_texts(model, count)
    results: dict[str, Rows] = {}

    def of_peer(name: str, engine: str, precision: str, batch: int, work: Texts) -> float:
        seconds, results[name] = peers.run(model, engine, precision, batch, work.texts)
        return work.tokens / seconds

    def of_kvrelay(work: Texts) -> float:
        started = time.perf_counter()
        results["kvrelay"] = client.embed(work.texts)
        return work.tokens / (time.perf_counter() - started)

    contenders: dict[Contender, Callable[[Texts], float]] = {
        Contender("kvrelay"): of_kvrelay,
        Contender(ST): partial(of_peer, ST, ST, "float32", 32),
        Contender(_TUNED, "batches of 8"): partial(of_peer, _TUNED, ST, "float32", 8),
    }
    if precision != "float32" and "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        contenders[Contender(_TUNED, "bfloat16")] = partial(of_peer, _TUNED, ST, "16-bit", 8)
    for engine in RUNTIMES:
        for batch in _BATCHES:
            measure = partial(of_peer, engine, engine, precision, batch)
            contenders[Contender(engine, f"batches of {batch}")] = measure

    with kvrelay_server(model, *FLAGS[precision]) as server:
        client = Client(server)
        client.embed(texts.texts[:32])
        peers.run(model, ST, "float32", 32, texts.texts[:4])  # waits for their process to start
        row = compare(texts, "kvrelay", contenders, turns)
        del row["ratio"]
        row |= {f"over {name}": row["kvrelay"] / row[name] for name in (ST, _TUNED)}
        row["over the faster runtime"] = row["kvrelay"] / max(row[each] for each in RUNTIMES)
        cosines = {name: least_cosine(rows, results[ST]) for name, rows in results.items()}
        row["1 - least cosine"] = {name: 1 - each for name, each in cosines.items() if name != ST}
        return row | (_long_ingest(server, client, texts) if precision == "16-bit" else {})


def _long_ingest(server: Server, client: Client, texts: Texts) -> dict[str, float]:
    """Sends ten times the texts, and a query now and then."""

    def query_ms() -> float:
        started = time.perf_counter()
        client.embed(_QUERY)
        return 1000 * (time.perf_counter() - started)

    alone = statistics.median(query_ms() for _ in range(20))
    before = server.pss_mb()
    during = []
    with ThreadPoolExecutor(1) as pool:
        ingest = pool.submit(client.embed, texts.texts * 10)
        while not wait([ingest], _QUERY_GAP_SECONDS).done:
            during.append(query_ms())
        ingest.result()
    return {
        "memory_mb": before,
        "memory_after_ten_times_mb": server.pss_mb(),
        "query_alone_ms": alone,
        "query_during_median_ms": statistics.median(during),
        "query_during_worst_ms": max(during),
    }
