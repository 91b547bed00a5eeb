import json
import re

import pytest

from engine.weights.sources.scheme import parse_scheme
from kvrelay.internal.checkpoint.overrides import apply_overrides
from kvrelay.internal.errors import SetupError

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(weights=(), group=(), **options):
    group = {"weights": {"num_bits": 4, "type": "int", **dict(weights)}, **dict(group)}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, **options}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method "bitsandbytes"'),
        ({"bits": 4, "group_size": 64}, "has no quant_method"),  # as MLX saves it
        (AWQ | {"version": "gemv"}, 'AWQ with version "gemv"'),
        (AWQ | {"backend": "llm-awq"}, 'backend "llm-awq"'),
        (AWQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"bits": 3}, "GPTQ with bits 3"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin"'),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype "int16"'),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "fp8", "fmt": "e2m1"}, 'fmt "e2m1"'),
        (compressed(format="nvfp4-pack-quantized"), 'format "nvfp4-pack-quantized"'),
        (compressed(format="dense"), 'format "dense"'),
        (compressed({"type": "float"}), "float with num_bits 4"),
        (compressed({"num_bits": 2}), "num_bits 2"),
        (compressed({"strategy": "tensor_group"}), 'strategy "tensor_group"'),
        (compressed(group={"input_activations": {"num_bits": 4}}), "input_activations"),
        (compressed(group={"output_activations": {"num_bits": 8}}), "output_activations"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_what_is_not_built_is_refused_by_name_with_a_remedy(options, named):
    with pytest.raises(SetupError, match=f"{re.escape(named)}.*Use an AWQ, GPTQ"):
        parse_scheme({"quantization_config": options})


@pytest.mark.parametrize(
    "options",
    ["awq", GPTQ | {"dynamic": [1]}, {"quant_method": "fp8", "weight_block_size": [128]}],
)
def test_a_malformed_scheme_is_explained(options):
    with pytest.raises(SetupError, match="malformed"):
        parse_scheme({"quantization_config": options})


def test_the_remedy_for_quantised_kv_works():
    config = {"quantization_config": compressed(kv_cache_scheme={"num_bits": 8})}
    with pytest.raises(SetupError, match="kv_cache_scheme is not supported") as refusal:
        parse_scheme(config)
    overrides = json.loads(re.search("--hf-overrides '(.*)'", str(refusal.value))[1])
    assert parse_scheme(apply_overrides(config, overrides)).method == "compressed-tensors"


def test_symmetric_awq_is_read_as_any_other():
    """AutoRound writes it, and still saves the zero points."""
    symmetric, usual = ({"quantization_config": AWQ | {"zero_point": z}} for z in (False, True))
    assert parse_scheme(symmetric) == parse_scheme(usual)
