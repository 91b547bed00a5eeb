"""The table of processors, by config.json's model_type."""

from collections.abc import Callable
from typing import Any

from kvrelay.internal.pictures.families import idefics3
from kvrelay.internal.pictures.processor import Processor

# Each is given config.json, and the settings of the checkpoint's processor and image processor.
PROCESSORS: dict[str, Callable[[dict[str, Any], dict[str, Any]], Processor]] = {
    "idefics3": idefics3.Idefics3Processor.read,
}
