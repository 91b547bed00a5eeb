"""What holding a checkpoint as int8 adds to its error, where its own codes cannot be kept.

A real model's linears are rounded to nearest as each format would store them, and then as the
engine holds them. An error is the norm of a difference over the norm of the original weights.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.lib import report
from engine.models import record_model
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import round_to
from engine.weights.held import read_rounded
from engine.weights.sources.source import Safetensors
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

GROUP = 64  # which divides SmolLM2's widths


def fp8_by_channel(weight: Tensor) -> Tensor:
    scales = weight.abs().amax(1, True) / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scales).to(torch.float8_e4m3fn).float() * scales


def int4_in_scattered_groups(weight: Tensor) -> Tensor:
    order = torch.randperm(weight.shape[1])
    groups = weight[:, order].view(len(weight), -1, GROUP)
    scales = groups.abs().amax(-1, True) / 7.5
    return ((groups / scales).round().clamp(-8, 7) * scales).flatten(1)[:, order.argsort()]


FORMATS: dict[str, Callable[[Tensor], Tensor]] = {
    "FP8": fp8_by_channel,
    "4 bits with desc_act": int4_in_scattered_groups,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    checkpoint = Checkpoint.find(parser.parse_args().model, weights=True)
    program, source = record_model(checkpoint.config)[1], Safetensors(checkpoint)
    torch.manual_seed(0)

    results = []
    for name, store in FORMATS.items():
        squares: defaultdict[str, float] = defaultdict(float)
        for matrix in (each for each in program.matrices if not each.sensitive):
            weight = read_rounded(source, matrix, WeightFormat.FLOAT32)
            stored = store(weight)
            held = round_to(stored, WeightFormat.INT8)
            differences = {
                "original": weight,
                "checkpoint": stored - weight,
                "conversion": held - stored,
                "both": held - weight,
                "both, as int4": round_to(stored, WeightFormat.INT4) - weight,
            }
            for key, difference in differences.items():
                squares[key] += float(difference.square().sum())
        whole = squares.pop("original")
        errors = {f"{key} %": 100 * (total / whole) ** 0.5 for key, total in squares.items()}
        results.append(report.show({"format": name, **errors}))
    report.save("conversion_error", results)


if __name__ == "__main__":
    main()
