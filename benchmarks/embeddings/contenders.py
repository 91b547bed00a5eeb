"""kvrelay through HTTP, and each peer in a process of its own. Both take texts, and tokenise."""

import base64
import json
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks.lib.client import Server
from benchmarks.lib.contenders import compute_threads

FLAGS = {"float32": ["--dtype=float32"], "16-bit": [], "int8": ["--quantization=int8"]}
_REQUEST_TEXTS = 32
_CLIENTS = 2
_PEERS = Path(__file__).parents[1] / "lib/peers/on_encoders.py"

Rows = NDArray[np.float32]


class Client:
    def __init__(self, server: Server) -> None:
        url = f"http://{server.address}"
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=600)

    def embed(self, texts: Sequence[str]) -> Rows:
        """Sends the texts in their own order, a few requests at a time, as an ingest does."""
        requests = [texts[i : i + _REQUEST_TEXTS] for i in range(0, len(texts), _REQUEST_TEXTS)]
        with ThreadPoolExecutor(_CLIENTS) as pool:
            return np.concatenate(list(pool.map(self._embed_once, requests)))

    def logits(self, query: str, documents: Sequence[str]) -> Rows:
        body = {"text_1": query, "text_2": documents, "use_activation": False}
        return np.array([each["score"] for each in self._data("/score", body)], np.float32)

    def _embed_once(self, texts: Sequence[str]) -> Rows:
        data = self._data("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
        return np.stack([np.frombuffer(base64.b64decode(d["embedding"]), "<f4") for d in data])

    def _data(self, route: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        return list(self.http.post(route, json=body).raise_for_status().json()["data"])


class Peers:
    """The script lib/peers/on_encoders.py, which says what `engine` and `precision` may be."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def run(
        self, model: str, engine: str, precision: str, batch: int, inputs: Sequence[Any]
    ) -> tuple[float, Rows]:
        """Returns the seconds that the inputs took, without the model's loading, and the result."""
        process = self._process
        assert process.stdin and process.stdout
        print(json.dumps([model, engine, precision, batch, inputs]), file=process.stdin, flush=True)
        reply = process.stdout.readline()
        if not reply:
            raise SystemExit(f"{engine} failed, as shown above. Does --peer-python have it?")
        seconds, rows = json.loads(reply)
        return seconds, np.array(rows, np.float32)


@contextmanager
def peers(python: str) -> Iterator[Peers]:
    command = [python, str(_PEERS), str(compute_threads()), "build/benchmarks/encoders"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Peers(process)


def least_cosine(ours: Rows, theirs: Rows) -> float:
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return float(((a * b).sum(1) / lengths).min())
