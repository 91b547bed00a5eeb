"""The node behind `kvrelay prefill`."""

from engine.loader import load_engine
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings


def load(settings: PrefillSettings) -> PrefillNode:
    return PrefillNode(load_engine(settings), settings)
