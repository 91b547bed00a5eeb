"""Makes the files beside it: one random weight, packed and dequantised by each format's library.

These libraries do not install beside the project, so run this in an environment of its own:

    pip install torch transformers accelerate pydantic logbar device-smi tokenicer pypcre defuser \\
        threadpoolctl dill setuptools wheel
    pip install --no-deps --no-build-isolation autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0 \\
        compressed-tensors==0.10.2

That compressed-tensors still has actorder by group, which later releases dropped.
"""

import importlib.util
import json
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS = 32, 128


def rounded(bits, group_size, *, shuffled=False, zero_of_zero=False):
    """A linear, its scales and zeros [outputs, groups], and each input's group."""
    torch.manual_seed(bits + group_size)
    groups = torch.arange(INPUTS) // group_size
    groups = groups[torch.randperm(INPUTS)] if shuffled else groups
    weight = torch.randn(OUTPUTS, INPUTS) * torch.empty(OUTPUTS, 1).uniform_(0.03, 0.15)
    if zero_of_zero:
        weight[::5] = weight[::5].abs()
    grouped = weight[:, groups.argsort()].view(OUTPUTS, -1, group_size)
    low, high, top = grouped.amin(-1).clamp(max=0), grouped.amax(-1), 2**bits - 1
    scales = ((high - low) / top).half().float()
    zeros = (-low / scales).round()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros, groups.int()


def skip_init(package):
    """Its __init__ imports models that today's transformers breaks. The packers need none."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def autoawq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = rounded(4, 64, zero_of_zero=True)
    packed = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
    values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    options = {"bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    return "autoawq", {"quant_method": "awq"} | options, packed.state_dict(), values


def autogptq(bits, group_size, desc_act):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    linear, *levels = rounded(bits, INPUTS if group_size < 0 else group_size, shuffled=desc_act)
    packed = QuantLinear(bits, group_size, INPUTS, OUTPUTS, bias=False)
    packed.pack(linear, *levels)
    values = packed(torch.eye(INPUTS)).T
    packed.scales = packed.scales.half()
    options = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    return "auto-gptq", {"quant_method": "gptq"} | options, packed.state_dict(), values


def gptqmodel(bits, format):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    packed = TorchLinear(bits, 32, False, False, INPUTS, OUTPUTS)
    packed.pack_original(*rounded(bits, 32, zero_of_zero=True))
    values = packed.dequantize_weight().T
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=bits, pack_dtype=None))
    options = {"bits": bits, "group_size": 32, "sym": False, "checkpoint_format": format}
    return "gptqmodel", {"quant_method": "gptq"} | options, packed.state_dict(), values


def actorder():
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    linear, scales, _, groups = rounded(4, 32, shuffled=True)
    args = QuantizationArgs(num_bits=4, strategy="group", group_size=32, actorder="group")
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(linear.weight.data, scales, args, g_idx=groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    options = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": args.model_dump()}},
    }
    return "compressed-tensors", options, tensors, compressor.decompress_weight(tensors, args)


def main():
    skip_init("awq")
    skip_init("auto_gptq")
    made = {
        "awq": autoawq(),
        "gptq-4": autogptq(4, 64, desc_act=False),
        "gptq-8-whole-row": autogptq(8, -1, desc_act=False),
        "gptq-4-desc-act": autogptq(4, 32, desc_act=True),
        "gptq-4-from-v2": gptqmodel(4, "gptq"),
        "gptq-v2-4": gptqmodel(4, "gptq_v2"),
        "gptq-v2-8": gptqmodel(8, "gptq_v2"),
        "w4a16-actorder": actorder(),
    }
    for name, (library, options, tensors, values) in made.items():
        save_file(
            {key: t.contiguous() for key, t in (tensors | {"values": values.half()}).items()},
            Path(__file__).with_name(f"{name}.safetensors"),
            {"options": json.dumps(options), "library": f"{library} {version(library)}"},
        )


if __name__ == "__main__":
    with torch.no_grad():
        main()
