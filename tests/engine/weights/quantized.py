"""Quantised checkpoints, each packed by its format's own library.

A maker writes a checkpoint, and returns a model that holds the library's own dequantised weights.
"""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import load_oracle, save_tiny

PACKED = Path(__file__).with_name("packed")
_SMALL = {"vocab_size": 301, "num_hidden_layers": 2, "initializer_range": 0.08}
_WIDE = _SMALL | {"hidden_size": 128, "intermediate_size": 256}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def from_fixture(name, folder):
    """The fixture is 32 by 128. It stands for both halves of one fused matrix, and for part of
    another. The rest stay floats, as ignored modules do."""
    save_tiny(folder, "llama", **_WIDE | {"intermediate_size": 32, "num_key_value_heads": 1})
    oracle, path = load_oracle(folder), PACKED / f"{name}.safetensors"
    packed = load_file(path)
    values = packed.pop("values").float()

    def edit(tensors):
        for module in ("0.mlp.gate_proj", "0.mlp.up_proj", "1.self_attn.v_proj"):
            module = f"model.layers.{module}"
            oracle.get_submodule(module).weight.data = values
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{key}": tensor.clone() for key, tensor in packed.items()}

    edit_tensors(folder, edit)
    with safe_open(path, "pt") as file:
        edit_config(folder, quantization_config=json.loads(file.metadata()["options"]))
    return oracle


def compress(model, folder, groups, ignore=("lm_head",)):
    """`groups` pairs targets with a preset's name. The ranges are the weights' own extremes."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    schemes = {}
    for targets, preset, *changes in groups:
        scheme = schemes[f"group_{len(schemes)}"] = q.preset_name_to_scheme(preset, targets)
        scheme.weights = scheme.weights.model_copy(update=dict(*changes))
    config = q.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    q.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.view(rows, len(module.weight) // rows, columns, -1)
            extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
            levels = calculate_qparams(*extremes, module.quantization_scheme.weights)
            for key, value in zip(("weight_scale", "weight_zero_point"), levels, strict=True):
                if (parameter := getattr(module, key, None)) is not None:
                    parameter.data = value.view(parameter.shape).to(parameter.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: module.weight.data for name, module in _weighted(model)}


def by_compressed_tensors(folder, *groups, family=("llama", {}), **options):
    model_type, config = family
    save_tiny(folder, model_type, **_WIDE | config)
    oracle = load_oracle(folder)
    weights = compress(load_oracle(folder), folder, groups, **options)
    for name, module in _weighted(oracle):
        module.weight.data = weights[name]
    return oracle


def by_transformers(folder, block, model_type="llama", **config):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    save_tiny(folder, model_type, **_WIDE | config)
    options = FineGrainedFP8Config(weight_block_size=block)
    quantizer, packed = SimpleNamespace(quantization_config=options), {}

    def round_linears(tensors):
        for name in [n for n in tensors if "layers" in n and n.endswith("proj.weight")]:
            packed.update(made := Fp8Quantize(quantizer).convert({name: tensors[name]}))
            stored = {key.rpartition(".")[2]: tensor for key, tensor in made.items()}
            [tensors[name]] = Fp8Dequantize(quantizer).convert(stored).values()

    edit_tensors(folder, round_linears)
    oracle = load_oracle(folder)
    for parameter in oracle.parameters():  # off the file, which is about to change
        parameter.data = parameter.data.clone()
    edit_tensors(folder, lambda tensors: tensors.update(packed))
    edit_config(folder, quantization_config=options.to_dict())
    return oracle


def _weighted(model):
    return [(name, module) for name, module in model.named_modules() if hasattr(module, "weight")]


def _preset(name, **changes):
    return lambda folder: by_compressed_tensors(folder, (["Linear"], name, changes))


def _mixed(folder):
    """Layer 0 fuses 4 bits with 8, and layer 1 fuses 4 with floats. The output layer has 4."""
    fours = ["re:.*(q|v|o|gate|up)_proj", "lm_head"]
    groups = (fours, "W4A16"), (["re:.*(k|down)_proj"], "W8A16")
    return by_compressed_tensors(folder, *groups, ignore=["re:.*layers.1.*k_proj"])


_MOE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "head_dim": 32}
# By name: the maker, the format that gate_proj is held in, and whether its codes are kept.
CASES = {
    "awq": (partial(from_fixture, "awq"), "int4", True),
    "gptq-4": (partial(from_fixture, "gptq-4"), "int4", True),
    "gptq-4-from-v2": (partial(from_fixture, "gptq-4-from-v2"), "int4", True),
    "gptq-8-whole-row": (partial(from_fixture, "gptq-8-whole-row"), "int8", True),
    "gptq-4-desc-act": (partial(from_fixture, "gptq-4-desc-act"), "int8", False),
    "gptq-v2-4": (partial(from_fixture, "gptq-v2-4"), "int4", True),
    "gptq-v2-8": (partial(from_fixture, "gptq-v2-8"), "int8", True),
    "w4a16-actorder": (partial(from_fixture, "w4a16-actorder"), "int8", False),
    "w4a16": (_preset("W4A16", actorder="weight"), "int4", True),
    "w4a16-asymmetric": (_preset("W4A16_ASYM", group_size=64), "int4", True),
    "w4a16-groups-of-16": (_preset("W4A16", group_size=16), "int8", False),
    "w8a16-asymmetric": (_preset("W8A16", symmetric=False), "int8", True),
    "w8a8": (_preset("W8A8"), "int8", True),
    "w8a8-asymmetric": (_preset("W8A8", symmetric=False), "int8", True),
    "mixed": (_mixed, "int4", True),
    "fp8-tensor": (_preset("FP8"), "int8", False),
    "fp8-channel": (_preset("FP8_DYNAMIC"), "int8", False),
    "fp8-block": (_preset("FP8_BLOCK", block_structure=[32, 64]), "int8", False),
    "fp8-transformers": (partial(by_transformers, block=(64, 32)), "int8", False),
    "fp8-transformers-tensor": (partial(by_transformers, block=None), "int8", False),
    "fp8-experts": (
        partial(by_transformers, block=(32, 32), model_type="qwen3_moe", **_MOE),
        "int8",
        False,
    ),
}
