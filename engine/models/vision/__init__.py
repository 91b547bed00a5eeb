"""The table of vision towers, by config.json's model_type."""

from collections.abc import Callable
from typing import Any

from engine.models.vision import idefics3
from engine.models.vision.tower import Tower

# Each reads the content of config.json. If it raises SetupError, the model still serves text.
TOWERS: dict[str, Callable[[dict[str, Any]], Tower]] = {
    "idefics3": idefics3.Idefics3Tower.read,
}
