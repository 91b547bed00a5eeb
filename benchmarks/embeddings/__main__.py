"""Embeddings and reranking, beside sentence-transformers, ONNX Runtime and OpenVINO."""

import argparse
import sys

from benchmarks.embeddings.accuracy import MODELS, accuracy
from benchmarks.embeddings.contenders import FLAGS, peers
from benchmarks.embeddings.speed import speed
from benchmarks.lib import report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["speed", "accuracy"])
    parser.add_argument("--models", nargs="+", help="Default: one for speed, five for accuracy.")
    parser.add_argument("--precisions", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--texts", type=int, default=192)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        help="One with sentence-transformers. Speed also needs onnx, onnxruntime, openvino, nncf.",
    )
    args = parser.parse_args()
    rows = []
    for model in args.models or (MODELS[:1] if args.suite == "speed" else MODELS):
        with peers(args.peer_python) as others:
            results = accuracy(model, args.precisions, others, args.texts)
            if args.suite == "speed":
                results = (
                    speed(model, each, others, args.texts, args.turns) for each in args.precisions
                )
            for precision, row in zip(args.precisions, results, strict=True):
                rows.append(report.show({"model": model, "precision": precision} | row))
    report.save(f"embeddings-{args.suite}", rows)


if __name__ == "__main__":
    main()
