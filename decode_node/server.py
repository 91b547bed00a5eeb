"""The node behind `kvrelay decode`."""

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from decode_node.step.model_runner import capacity_for
from engine.backends.ranks.link import Followers
from engine.loading.loader import load_gpu_model, load_model
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.grammar.compiler import Grammars


def load(settings: DecodeSettings, followers: Followers | None = None) -> DecodeNode:
    """Loads the model and builds the node. `settings.device` must have been settled."""
    if settings.device == "cpu":
        model = load_model(settings, followers)
    else:
        rows = settings.step_tokens
        model = load_gpu_model(settings, capacity_for(min(settings.max_num_seqs, rows), rows))
    return DecodeNode(model, settings, Grammars(Checkpoint.of(settings, weights=False)))
