"""Peak memory while a node loads its model, over the size of the weights that it ends with.

The peak is the process's resident memory (VmHWM) across the whole of `load_model`, less what
Python and the libraries held before. Mapped files count. The system's cache of the checkpoint,
which it can drop at any time, does not. The checkpoints have random values and Llama 3.2 1B's
widths. Few layers make it harder, since the embeddings are then most of the model.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.dummy_model import SHAPES
from benchmarks.lib import report
from engine.backends.cpu.packed_model import PackedModel
from engine.graph.program import Vector
from engine.loading.loader import load_model
from engine.loading.opened_model import OpenedModel
from engine.models import record_model
from engine.settings import EngineSettings
from kvrelay.internal.host.cpus import CpuList

TARGET = 1.2
GROUP = 128


def _random(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """Rows repeat, which is quicker to make and costs the loader the same."""
    rows = torch.randn(1, shape[1]) * 0.02 if dtype.is_floating_point else torch.arange(shape[1])
    return rows.to(dtype).expand(shape).contiguous()


def _floats(outputs: int, inputs: int) -> dict[str, Tensor]:
    return {"weight": _random(outputs, inputs, dtype=torch.bfloat16)}


def _awq(outputs: int, inputs: int) -> dict[str, Tensor]:
    return {
        "qweight": _random(inputs, outputs // 8),
        "qzeros": _random(inputs // GROUP, outputs // 8),
        "scales": torch.full((inputs // GROUP, outputs), 0.002).half(),
    }


def _gptq(outputs: int, inputs: int) -> dict[str, Tensor]:
    groups = torch.randperm(inputs).int() // GROUP
    return _awq(outputs, inputs) | {"qweight": _random(inputs // 8, outputs), "g_idx": groups}


def _fp8(outputs: int, inputs: int) -> dict[str, Tensor]:
    return {
        "weight": _random(outputs, inputs, dtype=torch.float8_e4m3fn),
        "weight_scale_inv": torch.ones(outputs // GROUP, inputs // GROUP),
    }


Linear = Callable[[int, int], dict[str, Tensor]]
# By name: a linear's tensors, quantization_config, and --quantization.
CASES: dict[str, tuple[Linear, dict[str, Any] | None, str | None]] = {
    "bfloat16": (_floats, None, None),
    "bfloat16 as int4": (_floats, None, "int4"),
    "awq": (_awq, {"quant_method": "awq", "group_size": GROUP}, None),
    "gptq desc_act": (_gptq, {"quant_method": "gptq", "group_size": GROUP}, None),
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}, None),
}


def write_checkpoint(folder: Path, case: str, layers: int) -> None:
    linear, scheme, _ = CASES[case]
    config = {"model_type": "llama", "vocab_size": 128_256, "tie_word_embeddings": True}
    config |= SHAPES["1b"] | {"num_hidden_layers": layers}
    program = record_model(config)[1]
    tensors: dict[str, Tensor] = {}
    for matrix in program.matrices:
        for name, size in matrix.parts:
            made = (_floats if matrix.sensitive else linear)(size, matrix.inputs)
            tensors |= {name.removesuffix("weight") + key: each for key, each in made.items()}
    arguments = (arg for each in program.instructions for arg in each.args.values())
    for vector in (arg for arg in arguments if isinstance(arg, Vector)):
        tensors |= {name: torch.ones(size) for name, size in vector.parts}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    (folder / "tokenizer.json").write_text("{}")


def _status_bytes(key: str) -> int:
    match = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) << 10


def measure(settings: EngineSettings) -> dict[str, Any]:
    """Measures one load. Call it in a new process, whose allocator holds nothing spare."""
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before, started = _status_bytes("VmRSS"), time.process_time()
    load_model(settings)
    peak, seconds = _status_bytes("VmHWM") - before, time.process_time() - started
    model = OpenedModel.of(settings)
    weights = PackedModel(model.program, model.source, model.precision.on_cpu()).bytes
    sizes = {"weights MiB": weights >> 20, "peak MiB": peak >> 20, "ratio": peak / weights}
    return sizes | {"met": peak <= TARGET * weights, "CPU seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--cpus", type=CpuList.parse)
    args = parser.parse_args()

    results = []
    processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as name, processes:
        cache = Path(name, "cache")
        for case in args.case or CASES:
            write_checkpoint(Path(name), case, args.layers)
            common: dict[str, Any] = {"model": name, "cache_dir": str(cache), "pin_threads": False}
            common |= {"quantization": CASES[case][2], "cpus": args.cpus}
            for route, most in (("into the cache", 1 << 40), ("into memory", 1)):
                row = processes.apply(measure, [EngineSettings(**common, cache_max_bytes=most)])
                results.append(report.show({"checkpoint": case, "packed": route} | row))
                shutil.rmtree(cache, ignore_errors=True)
    report.save("load_memory", results)


if __name__ == "__main__":
    main()
