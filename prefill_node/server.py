"""The node behind `kvrelay prefill`."""

from engine.backends.ranks.link import Followers
from engine.loading.loader import load_engine
from engine.loading.ranks_loader import load_leader
from prefill_node.heap import retain_freed_buffers
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings


def load(settings: PrefillSettings, followers: Followers | None = None) -> PrefillNode:
    engine = load_leader(settings, followers) if followers else load_engine(settings)
    retain_freed_buffers()
    return PrefillNode(engine, settings)
