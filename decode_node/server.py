"""The node behind `kvrelay decode`."""

from decode_node.service import DecodeNode
from decode_node.settings import DecodeSettings
from engine.loader import load_engine
from kvrelay.internal.errors import SetupError


def load(settings: DecodeSettings) -> DecodeNode:
    if settings.device not in ("auto", "cpu"):
        raise SetupError(f"--device {settings.device} is not supported yet. Use --device cpu.")
    return DecodeNode(load_engine(settings), settings)
