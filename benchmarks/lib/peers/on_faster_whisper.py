"""Times faster-whisper's batched mode. Run as: python on_faster_whisper.py MODEL TYPE THREADS.

It prints a line when it is ready. Then each line of JSON in, [path, batch size], is answered by
[seconds, text]. Like kvrelay's `json` format, it decodes greedily and without timestamps.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel


def converted(model: str) -> Path:
    """Converts in another process, so that this one loads no torch."""
    folder = Path("build/benchmarks/ctranslate2", model.replace("/", "--"))
    if not (folder / "model.bin").exists():
        command = [sys.executable, "-m", "ctranslate2.converters.transformers", "--force"]
        command += ["--model", model, "--output_dir", str(folder)]
        command += ["--copy_files", "tokenizer.json", "preprocessor_config.json"]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return folder


def main() -> None:
    name, compute_type, threads = sys.argv[1:]
    model = WhisperModel(
        str(converted(name)), "cpu", compute_type=compute_type, cpu_threads=int(threads)
    )
    pipeline = BatchedInferencePipeline(model)
    pipeline.transcribe(np.zeros(16_000, np.float32))  # loads its voice detector, and encodes
    print("ready", flush=True)
    for line in sys.stdin:
        path, batch = json.loads(line)
        started = time.perf_counter()
        segments, _ = pipeline.transcribe(path, batch_size=batch, beam_size=1, temperature=0)
        text = "".join(segment.text for segment in segments)
        print(json.dumps([time.perf_counter() - started, text]), flush=True)


if __name__ == "__main__":
    main()
