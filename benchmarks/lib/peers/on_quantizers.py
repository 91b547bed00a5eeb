"""Quantises a Llama with a format's own tool, or scores tokens with what that tool reads back.

    python on_quantizers.py quantize KIND FOLDER MODEL < tokens.json
    python on_quantizers.py score KIND FOLDER RESULT.json < tokens.json

Each tool has an environment of its own, so each is imported only where it is used.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

GROUP = 64  # which divides SmolLM2's widths
_AWQ_TOKENS = 64  # its search runs each layer 20 times on them
_GPTQ_TOKENS = 128


def quantize_awq(model: str, folder: str, tokens: list[int]) -> None:
    from awq import AutoAWQForCausalLM

    loaded = AutoAWQForCausalLM.from_pretrained(model, torch_dtype=torch.float32, device_map="cpu")
    loaded.quantize(
        AutoTokenizer.from_pretrained(model),
        quant_config={"w_bit": 4, "q_group_size": GROUP, "zero_point": True, "version": "GEMM"},
        calib_data=[tokens[:_AWQ_TOKENS]],
        max_calib_seq_len=_AWQ_TOKENS,
        apply_clip=False,
        duo_scaling=False,  # with it, 0.2.9's search on a CPU overwrites the original weights
    )
    loaded.model.half()  # as published ones are. A CPU calibrates faster in float32
    loaded.save_quantized(folder)


def quantize_gptq(model: str, folder: str, tokens: list[int]) -> None:
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        bits=4, group_size=GROUP, device="cpu", offload_to_disk=False, pack_impl="original"
    )
    loaded = GPTQModel.load(model, config)
    tokens = tokens[:_GPTQ_TOKENS]
    loaded.quantize([{"input_ids": tokens, "attention_mask": [1] * len(tokens)}])
    loaded.save(folder)


def quantize_compressed(model: str, folder: str, preset: str) -> None:
    """Rounds to nearest, which needs no calibration."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights and scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    loaded: Any = AutoModelForCausalLM.from_pretrained(model)
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    oneshot(model=loaded, recipe=recipe)
    loaded.save_pretrained(folder, save_compressed=True)


def load_awq(folder: str) -> Any:
    """Uses AutoAWQ's unpacking alone, since on a CPU its loader needs IPEX."""
    from awq.utils.packing_utils import dequantize_gemm

    tensors = load_file(Path(folder, "model.safetensors"))
    for module in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        parts = [tensors.pop(module + part) for part in ("qweight", "qzeros", "scales")]
        tensors[module + "weight"] = dequantize_gemm(*parts, 4, GROUP).T
    config = LlamaConfig.from_pretrained(folder)
    del config.quantization_config
    return LlamaForCausalLM.from_pretrained(None, config=config, state_dict=tensors)


def load_gptq(folder: str) -> Any:
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.nn_modules.qlinear.torch import dequantize_model

    return dequantize_model(GPTQModel.load(folder, device="cpu", backend=BACKEND.GPTQ_TORCH).model)


def load_compressed(folder: str) -> Any:
    """Leaves activations as floats, since kvrelay does not round them the checkpoint's way."""
    from compressed_tensors.quantization import disable_quantization
    from transformers import CompressedTensorsConfig

    config = CompressedTensorsConfig(dequantize=True)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    return model.apply(disable_quantization)


def quantize(kind: str, folder: str, model: str, tokens: list[int]) -> None:
    if kind == "AWQ":
        quantize_awq(model, folder, tokens)
    elif kind == "GPTQ":
        quantize_gptq(model, folder, tokens)
    else:
        quantize_compressed(model, folder, kind)
    if not Path(folder, "tokenizer.json").exists():
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def score(kind: str, folder: str, result: str, tokens: list[int]) -> None:
    """Saves the logprob of each token but the first, in float32."""
    model = {"AWQ": load_awq, "GPTQ": load_gptq}.get(kind, load_compressed)(folder)
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logits = torch.nn.Module.float(model)(ids[None]).logits[0, :-1]
    Path(result).write_text(
        json.dumps(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist())
    )


if __name__ == "__main__":
    action, kind, folder, other = sys.argv[1:]
    {"quantize": quantize, "score": score}[action](kind, folder, other, json.load(sys.stdin))
