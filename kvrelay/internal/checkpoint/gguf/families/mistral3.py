"""Ministral 3 and Devstral 2. Mistral Small 3 has this name too, in newer files."""

from kvrelay.internal.checkpoint.gguf.architecture import Architecture, Config, Settings
from kvrelay.internal.checkpoint.gguf.names import PERMUTED


def _config(file: Settings, common: Config) -> Config:
    scaling = dict(common["rope_scaling"] or {"rope_type": "default"})
    if all_dim := file.get("rope.scaling.yarn_log_multiplier"):
        scaling |= {"mscale": 1, "mscale_all_dim": all_dim}  # the file has only the second
    if growth := file.get("attention.temperature_scale"):
        scaling["llama_4_scaling_beta"] = growth
    return {"model_type": "ministral3", "rope_scaling": scaling}


MISTRAL3 = Architecture(_config, PERMUTED, unused=("v.", "mm."))
