"""Reads the settings that models with recurrent layers have in common."""

from collections.abc import Callable

from engine.graph.recorder import MAX_RECURRENT_DIM, MAX_TAPS, PANEL_COLUMNS
from engine.models.common import FULL, layer_count
from engine.models.config_file import ConfigFile

LINEAR = "linear_attention"
# Granite's checkpoints have older names for the two kinds of layer.
_RECURRENT = (LINEAR, "mamba")
_ATTENTION = (FULL, "attention")


def read_recurrent_layers(file: ConfigFile, default: Callable[[int], bool]) -> list[bool]:
    """Says of each layer whether it is recurrent. `default` does, unless config.json lists them."""
    layers = layer_count(file)
    kinds = file.get("layer_types", [LINEAR if default(i) else FULL for i in range(layers)])
    if type(kinds) is not list or len(kinds) != layers:
        file.lacks("layer_types", f"a list of {layers} names")
    if any(kind not in (*_RECURRENT, *_ATTENTION) for kind in kinds):
        file.refuse("layer_types")
    if all(kind in _RECURRENT for kind in kinds):
        file.lacks("layer_types", f"a list with at least one {FULL}")
    return [kind in _RECURRENT for kind in kinds]


def checked_head_dim(file: ConfigFile, key: str, dim: int) -> int:
    """Returns the size of a recurrent head's keys or values, or refuses it under the name `key`."""
    if dim % PANEL_COLUMNS or not 0 < dim <= MAX_RECURRENT_DIM:
        file.lacks(key, f"a multiple of {PANEL_COLUMNS}, up to {MAX_RECURRENT_DIM}")
    return dim


def read_taps(file: ConfigFile, key: str) -> int:
    """Reads the length of a causal convolution."""
    taps = file.size(key, 4)
    if not 2 <= taps <= MAX_TAPS:
        file.lacks(key, f"a number from 2 to {MAX_TAPS}")
    return taps
