"""kvrelay runs under `serve` and is called through the `openai` package. All decode greedily."""

import difflib
import io
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import IO, Any

import httpx
import numpy as np
import openai

from benchmarks.lib.client import Server, kvrelay_server
from benchmarks.lib.contenders import compute_threads
from benchmarks.lib.turns import Contender, compare
from benchmarks.speech.recordings import write_wav
from kvrelay.internal.checkpoint.speech import SAMPLE_RATE
from router.media.pauses import Samples, cut_at_pauses

FLAGS = {"float32": ["--dtype=float32"], "16-bit": [], "int8": ["--quantization=int8"]}
_PEER = "faster-whisper"
_PEER_SCRIPT = Path(__file__).parents[1] / "lib/peers/on_faster_whisper.py"
_SAMPLE_SECONDS = 0.5  # between looks at the memory


def transcribe(server: Server, model: str, file: IO[bytes] | Path) -> str:
    http = httpx.Client(trust_env=False, timeout=None)
    url = f"http://{server.address}/v1"
    with openai.OpenAI(base_url=url, api_key="none", http_client=http) as client:  # type: ignore[arg-type]
        return client.audio.transcriptions.create(model=model, file=file).text


def speed(
    model: str,
    precision: str,
    samples: Samples,
    folder: Path,
    python: str,
    batches: Sequence[int],
    turns: int,
) -> dict[str, Any]:
    """Gives seconds of sound for each second, from the file to the text. Loading is not timed.

    On a CPU the peer has no 16-bit type, so for that it runs in float32.
    """
    path = folder / "speech.wav"
    with path.open("wb") as file:
        write_wav(file, samples)
    seconds = len(samples) / SAMPLE_RATE
    texts: dict[str, str] = {}

    def of_kvrelay(path: Path) -> float:
        started = time.perf_counter()
        texts["kvrelay"] = transcribe(server, model, path)
        return seconds / (time.perf_counter() - started)

    def of_peer(batch: int, path: Path) -> float:
        assert peer.stdin and peer.stdout
        print(json.dumps([str(path), batch]), file=peer.stdin, flush=True)
        taken, texts[_PEER] = json.loads(peer.stdout.readline())
        return float(seconds / taken)

    contenders: dict[Contender, Callable[[Path], float]] = {Contender("kvrelay"): of_kvrelay}
    contenders |= {Contender(_PEER, f"batches of {n}"): partial(of_peer, n) for n in batches}
    compute_type = "int8" if precision == "int8" else "float32"
    command = [python, str(_PEER_SCRIPT), model, compute_type, str(compute_threads())]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
        kvrelay_server(model, *FLAGS[precision]) as server,
    ):
        if not (peer.stdout and peer.stdout.readline()):
            raise SystemExit(f"{_PEER} failed, as shown above. Does --peer-python have it?")
        row = compare(path, "kvrelay", contenders, turns)
    ours, theirs = (re.findall(r"\w+", texts[name].lower()) for name in ("kvrelay", _PEER))
    return row | {
        "work": f"{seconds:g} s",
        "words": {"kvrelay": len(ours), _PEER: len(theirs)},
        "words in common": difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio(),
    }


def accuracy(model: str, precisions: Sequence[str], samples: Samples) -> Iterator[dict[str, Any]]:
    """Sends each piece as a recording, and counts those with transformers' text in float32."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    *pieces, _ = cut_at_pauses([samples.astype("float32") / (1 << 15)])
    processor: Any = WhisperProcessor.from_pretrained(model)
    oracle: Any = WhisperForConditionalGeneration.from_pretrained(model, dtype="float32")
    expected = []
    for piece in pieces:
        inputs = processor(
            piece.samples / (1 << 15), sampling_rate=SAMPLE_RATE, return_tensors="pt"
        )
        tokens = oracle.generate(inputs.input_features)[0]
        expected.append(processor.decode(tokens, skip_special_tokens=True).strip())
    del oracle
    for precision in precisions:
        texts = []
        with kvrelay_server(model, *FLAGS[precision]) as server:
            for piece in pieces:
                file = io.BytesIO()
                write_wav(file, piece.samples)
                texts.append(transcribe(server, model, file))
        ours, theirs = (" ".join(each).split() for each in (texts, expected))
        yield {
            "pieces": len(pieces),
            "equal": sum(map(str.__eq__, texts, expected)),
            "words in common": difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio(),
        }


def memory(model: str, precision: str, samples: Samples, folder: Path) -> dict[str, Any]:
    """Gives the peak of all the processes, for the recording and then for ten times as much.

    Each run's fifths have a peak of their own, which tells a leak from a cache that fills.
    """
    row: dict[str, Any] = {"seconds": len(samples) / SAMPLE_RATE}
    with kvrelay_server(model, *FLAGS[precision]) as server, ThreadPoolExecutor(1) as pool:
        for repeats in (1, 10):
            with (folder / "speech.wav").open("w+b") as file:
                write_wav(file, samples, repeats)
                sizes = [server.pss_mb()]
                request = pool.submit(transcribe, server, model, file)
                while not wait([request], _SAMPLE_SECONDS).done:
                    sizes.append(server.pss_mb())
            row[f"x{repeats}"] = {
                "peak_mb": max(sizes),
                "by_fifth": [float(part.max(initial=0)) for part in np.array_split(sizes, 5)],
                "words": len(request.result().split()),
            }
    return row
