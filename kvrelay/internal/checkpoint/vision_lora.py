"""Phi-4-multimodal's own LoRA adapter, which serves every request that has a picture."""

from typing import Any

from kvrelay.internal.checkpoint.adapters import MAX_RANK, Adapter, LoraModule, open_adapters
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.model_files import VISION_LORA
from kvrelay.internal.errors import SetupError


def open_vision_lora(checkpoint: Checkpoint) -> Adapter | None:
    """Returns None if the model has none, or has had it merged in."""
    config = checkpoint.config
    folder = checkpoint.folder / VISION_LORA
    if config.get("model_type") == "phi4_multimodal" and folder.is_dir():
        return open_adapters([f"{VISION_LORA}={folder}"])[0]
    if config.get("model_type") != "phi4mm" or not config.get("vision_lora"):
        return None
    try:
        modules = _own_modules(config)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot use config.json's vision_lora: {error!r}.") from error
    # Its name can serve as its digest, since the model's fingerprint covers it.
    return Adapter(VISION_LORA, str(checkpoint.folder), None, modules, digest=VISION_LORA)


def _own_modules(config: dict[str, Any]) -> dict[str, LoraModule]:
    """Describes an adapter of all the layers' linears, whose tensors lie beside their weights."""
    rank = int(config["vision_lora"]["r"])
    if rank > MAX_RANK:
        raise ValueError(f"its rank is over {MAX_RANK}")
    scale = float(config["vision_lora"]["lora_alpha"]) / rank
    hidden = int(config["hidden_size"])
    mlp = int(config["intermediate_size"])
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {  # inputs and outputs
        "self_attn.qkv_proj": (hidden, hidden + 2 * kv),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_up_proj": (hidden, 2 * mlp),
        "mlp.down_proj": (mlp, hidden),
    }
    modules = {}
    for layer in range(config["num_hidden_layers"]):
        for linear, shape in shapes.items():
            name = f"model.layers.{layer}.{linear}"
            a, b = (f"{name}.lora_{factor}.vision.weight" for factor in "AB")
            modules[name] = LoraModule(a, b, rank, *shape, scale)
    return modules
