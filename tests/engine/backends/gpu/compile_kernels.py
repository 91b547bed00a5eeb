"""Compiles the kernels that a full-sized model launches, for a card that need not be there.

A script, since Triton cannot compile in a process in which it interprets. It prints a line of JSON
for each kernel. An Arc needs Intel's Triton, which `make test-xpu-compile` installs.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.backends.gpu import weights
from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.device import launch_options
from engine.backends.gpu.inputs import Shape, Shapes
from engine.backends.gpu.paged_kv import FP8
from engine.graph.backend import Capacity
from engine.models import record_model
from engine.weights.formats.precision import DTYPES, GROUP, Precision, Quantized
from engine.weights.sources.source import RandomWeights
from tests.support.gpu_stand_in.device import StandIn

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
GEMMA = LLAMA_8B | {
    "model_type": "gemma3_text",
    "head_dim": 256,
    "sliding_window": 1024,
    "layer_types": ["sliding_attention"],
}
MOE = LLAMA_8B | {
    "model_type": "qwen3_moe",
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# The model, its precision, and the type of its KV.
CASES = {
    "int4": (LLAMA_8B, Precision("bfloat16", "int4"), torch.bfloat16),
    "head 256, fp8": (GEMMA, Precision("bfloat16"), FP8),
    "head 256, float32": (GEMMA, Precision("float32"), torch.float32),
    "experts": (MOE, Precision("float16"), torch.float16),
    "head 256": (GEMMA, Precision("bfloat16"), torch.bfloat16),
    "int4 experts": (MOE, Precision("bfloat16", "int4"), FP8),
    "int8, float32": (LLAMA_8B | {"head_dim": 80}, Precision("float32", "int8"), torch.float32),
}
SHAPES = [Shape(192, 16, True), Shape(1, 1, False)]
ARC = {"has_subgroup_matrix_multiply_accumulate": True, "has_bfloat16_conversions": True}
CARDS = {
    "h100": ("cuda", 90),
    "arc-a": ("xpu", ARC | {"sub_group_sizes": [8, 16, 32]}),
    "arc-b": ("xpu", ARC | {"sub_group_sizes": [16, 32], "has_subgroup_2d_block_io": True}),
}


class Compiler(StandIn):
    """Its tensors have no memory, and its launches only compile."""

    def __init__(self, target):
        super().__init__()
        self.target = target
        self.torch, self.cores, self.compiled = torch.device("meta"), 132, {}

    def matmul(self, out, x, weight):
        assert x.dtype == weight.dtype and out.is_contiguous()

    def launch(self, kernel, grid, *args, **options):
        assert min(grid) > 0 and max(grid[1:], default=0) < 2**16  # CUDA's limits
        assert all(arg.is_meta for arg in args if torch.is_tensor(arg))  # none is left on the host
        compiled = kernel.warmup(*args, grid=grid, **launch_options(self.target, options))
        self.compiled[compiled.hash] = compiled


def blank_matrix(source, matrix, format, device):
    if format in DTYPES:
        return torch.empty(matrix.outputs, matrix.inputs, dtype=DTYPES[format], device=device)
    codes = torch.empty(matrix.outputs, matrix.inputs // GROUP, GROUP, device=device).byte()
    return Quantized(codes, codes[..., :1].half(), codes[..., :1].half())


def aim_at(kind, architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(kind, architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    if kind == "xpu":
        # It would build a helper against the SYCL runtime, only to name the card.
        nameless = SimpleNamespace(parse_device_arch=lambda number: "")
        module = triton.backends.backends["intel"].compiler.__init__.__globals__
        module["compile_module_from_src"] = lambda *source: nameless


def compile_case(kind, name):
    weights.read_held, Shapes.all = blank_matrix, lambda self: SHAPES
    (config, precision, kv_dtype), device = CASES[name], Compiler(kind)
    _, program = record_model(config)
    kv = torch.empty(4, 1, program.kv_heads, 2, 32, program.head_dim, dtype=kv_dtype, device="meta")
    backend = GpuBackend(program, RandomWeights(), precision, device)
    workspace = backend.workspace(Capacity(192, 192, 128, 128))
    workspace._sampled_here = workspace._sampled  # nothing can be copied from these tensors
    workspace.warm_up(kv)
    return device.compiled.values()


def spills(kernel, chip):
    """As Intel's offline compiler counts them, when it makes machine code."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(kernel.asm["spv"])
        command = ["ocloc", "compile", "-spirv_input", "-file", "kernel.spv", "-device", chip]
        log = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
    return sum(map(int, re.findall(r"spilled around (\d+)", log)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("cases", nargs="*", help=f"of {list(CASES)}. Default: all")
    parser.add_argument("--ocloc", metavar="CHIP", help="count spills on it. An A770 is acm-g10")
    args = parser.parse_args()
    kind, architecture = CARDS[args.card]
    aim_at(kind, architecture)
    for case in args.cases or CASES:
        for kernel in compile_case(kind, case):
            facts = {"case": case, "name": kernel.name, "shared": kernel.metadata.shared}
            code = kernel.asm["ptx" if kind == "cuda" else "llir"]
            facts["uses_matrix_units"] = bool(re.search(r"mma[._]|_matrix_mad_", code))
            facts["uses_float64"] = bool(re.search(r"\bdouble\b", kernel.asm["llir"]))
            if args.ocloc:
                facts["spills"] = spills(kernel, args.ocloc)
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
