"""Whisper: its speed beside faster-whisper, its text beside transformers', and its memory."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.lib import report
from benchmarks.speech.recordings import speech_of
from benchmarks.speech.suites import FLAGS, accuracy, memory, speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["speed", "accuracy", "memory"])
    parser.add_argument("--models", nargs="+", default=["openai/whisper-base"])
    parser.add_argument("--precisions", nargs="+", choices=FLAGS, default=["float32", "int8"])
    parser.add_argument("--audio", type=Path, help="Default: espeak-ng reads the architecture.")
    parser.add_argument("--minutes", type=float, default=10, help="The sound is cut or repeated.")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 16], help="The peer's.")
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        help="For speed: one with faster-whisper, and with transformers and torch to convert.",
    )
    args = parser.parse_args()
    samples = speech_of(args.audio, 60 * args.minutes)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model in args.models:
            if args.suite == "accuracy":
                results = accuracy(model, args.precisions, samples)
            elif args.suite == "memory":
                results = (memory(model, each, samples, folder) for each in args.precisions)
            else:
                options = folder, args.peer_python, args.batches, args.turns
                results = (speed(model, each, samples, *options) for each in args.precisions)
            for precision, row in zip(args.precisions, results, strict=True):
                rows.append(report.show({"model": model, "precision": precision} | row))
    report.save(f"speech-{args.suite}", rows)


if __name__ == "__main__":
    main()
