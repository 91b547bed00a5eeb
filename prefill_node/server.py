"""The node behind `kvrelay prefill`."""

from engine.backends.ranks.link import Followers
from engine.loading.loader import load_model
from prefill_node.heap import retain_freed_buffers
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings


def load(settings: PrefillSettings, followers: Followers | None = None) -> PrefillNode:
    model = load_model(settings, followers)
    retain_freed_buffers()
    return PrefillNode(model, settings)
