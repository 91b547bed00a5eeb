"""How a checkpoint was quantised: its quantization_config, checked.

Which modules a scheme covers, and at how many bits, is left to the tensors. Every format saves a
module that it skipped as plain floats, so ignore lists and their patterns need no matching here.
"""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)

_REMEDY = (
    "Use an AWQ, GPTQ, compressed-tensors (W4A16, W8A16, W8A8) or FP8 checkpoint, "
    "or the 16-bit one with --quantization int8 or int4."
)
Options = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    method: str  # awq, gptq, compressed-tensors, fp8 or mxfp4
    group_sizes: tuple[int, ...] = ()  # how many inputs may share a scale, besides all of them
    block_heights: tuple[int, ...] = ()  # how many outputs may, besides one and all
    zeros_less_one: bool = False  # as GPTQ's first format stores them
    symmetric: bool = True  # if not, a module must have zero points
    reordered: bool = False  # if so, a module must list its inputs' groups


def parse_scheme(config: dict[str, Any]) -> Scheme | None:
    """Reads the scheme from a whole config.json. Returns None if it is not quantised."""
    options = config.get("quantization_config")
    if options is None:
        return None
    try:
        options = _given(options)
        if "quant_method" not in options:
            raise SetupError(f"quantization_config in config.json has no quant_method. {_REMEDY}")
        method = _choice("quantisation", options, "quant_method", *_PARSERS)
        if options.get("kv_cache_scheme"):
            raise SetupError(
                "The checkpoint's kv_cache_scheme is not supported. To run it with 16-bit KV, pass "
                """--hf-overrides '{"quantization_config": {"kv_cache_scheme": null}}'."""
            )
        return _PARSERS[method](options)
    except (AttributeError, TypeError, LookupError) as error:
        raise SetupError(
            f"quantization_config in config.json is malformed ({error}). Download it again."
        ) from error


def quantization_at_load(asked: str | None, scheme: Scheme | None) -> str | None:
    """Resolves --quantization to int8, int4 or None.

    vLLM's names of methods only say what the checkpoint is, so they are just checked against it.
    """
    if asked in (None, "int8", "int4"):
        return asked
    method = asked.removesuffix("_marlin")
    if method == "fp8" and scheme is None:
        log.info("--quantization fp8 holds the weights as int8, since there are no FP8 kernels")
        return "int8"
    if scheme is None or method != scheme.method:
        raise SetupError(
            f"--quantization is {asked}, but the checkpoint is "
            f"{scheme.method if scheme else 'not quantised'}. "
            "Leave the flag out, or give int8 or int4 to quantise at load."
        )
    return None


def _awq(options: Options) -> Scheme:
    for key in ("bits", "w_bit"):
        _choice("AWQ", options, key, 4)
    for key in ("version", "format", "checkpoint_format"):
        _choice("AWQ", options, key, "gemm")
    _choice("AWQ", options, "pack_dtype", "int32")
    if options.get("backend") == "llm-awq":  # the others only choose a kernel
        raise _unsupported("AWQ", "backend", "llm-awq")
    _refuse("AWQ", options, "adapter", "rotation")
    return Scheme("awq", _sizes([options.get("group_size", options.get("q_group_size", 128))]))


def _gptq(options: Options) -> Scheme:
    modules = [options, *map(_given, options.get("dynamic", {}).values())]
    for module in modules:
        _choice("GPTQ", module, "bits", 4, 8)
        _choice("GPTQ", module, "pack_dtype", "int32")
        _refuse("GPTQ", module, "is_marlin_format", "adapter", "rotation")
    keys = ("checkpoint_format", "format")
    formats = [_choice("GPTQ", options, key, "gptq", "gptq_v2") for key in keys]
    sizes = _sizes(module.get("group_size") for module in modules)
    reordered = all((options | module).get("desc_act") for module in modules)
    return Scheme("gptq", sizes, zeros_less_one="gptq_v2" not in formats, reordered=reordered)


def _fp8(options: Options) -> Scheme:
    _choice("FP8", options, "fmt", "e4m3", "e5m2")
    _choice("FP8", options, "activation_scheme", "dynamic", "static")
    block = options.get("weight_block_size", [None, None])
    return Scheme("fp8", _sizes([block[1]]), _sizes([block[0]]))


def _compressed_tensors(options: Options) -> Scheme:
    name = "compressed-tensors"
    layouts = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    _choice(name, _given(options.get("sparsity_config", {})), "format", "dense")
    _refuse(name, options, "transform_config")
    groups = [_given(group) for group in options.get("config_groups", {}).values()]
    if groups:
        _choice(name, options, "format", *layouts, "mixed-precision")
    widths = []
    heights = []
    symmetric = not groups
    reordered = bool(groups)
    for group in groups:
        _choice(name, group, "format", *layouts)
        _refuse(name, group, "output_activations")
        _choice(f"{name} input_activations", group.get("input_activations", {}), "num_bits", 8)
        weights = _given(group.get("weights", {}))
        if _choice(name, weights, "type", "int", "float") == "float":
            _choice(f"{name} float", weights, "num_bits", 8)
        _choice(name, weights, "num_bits", 4, 8)
        _choice(name, weights, "strategy", "tensor", "channel", "group", "block")
        block = weights.get("block_structure", [None, None])
        heights.append(block[0])
        widths += [block[1], weights.get("group_size")]
        symmetric |= weights.get("symmetric", True)
        reordered &= weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(name, _sizes(widths), _sizes(heights), symmetric=symmetric, reordered=reordered)


_PARSERS: dict[str, Callable[[Options], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": lambda options: Scheme("mxfp4"),
}


def _given(options: Options) -> Options:
    return {key: value for key, value in options.items() if value is not None}


def _sizes(sizes: Iterable[Any]) -> tuple[int, ...]:
    """Returns the distinct sizes in order, without -1 and null, which mean a whole row."""
    return tuple(sorted({size for size in sizes if type(size) is int and size > 0}))


def _choice(name: str, options: Options, key: str, *supported: Any) -> Any:
    """Returns an option, or refuses it if it is not in `supported`. The first is the default."""
    value = options.get(key, supported[0])
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise _unsupported(name, key, value)
    return value


def _refuse(name: str, options: Options, *keys: str) -> None:
    for key in keys:
        if options.get(key):
            raise SetupError(f"The checkpoint's {name} {key} is not supported. {_REMEDY}")


def _unsupported(name: str, key: str, value: Any) -> SetupError:
    return SetupError(
        f"The checkpoint's {name} with {key} {json.dumps(value)} is not supported. {_REMEDY}"
    )
