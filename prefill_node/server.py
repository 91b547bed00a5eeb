"""The node behind `kvrelay prefill`."""

from engine.backends.ranks.link import Followers
from engine.loading.encoder import load_encoder
from engine.loading.loader import load_model
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import encoder_spec
from prefill_node.encode.service import EncodeNode
from prefill_node.heap import retain_freed_buffers
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings


def load(settings: PrefillSettings, followers: Followers | None = None) -> PrefillNode | EncodeNode:
    if spec := encoder_spec(Checkpoint.of(settings, weights=False), settings.task):
        return EncodeNode(load_encoder(settings, spec), settings)
    model = load_model(settings, followers)
    retain_freed_buffers()
    return PrefillNode(model, settings)
