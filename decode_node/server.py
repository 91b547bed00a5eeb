"""The node behind `kvrelay decode`."""

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from decode_node.step.model_runner import capacity_for
from engine.backends.ranks.link import Followers
from engine.loading.gpu_loader import load_gpu_engine
from engine.loading.loader import Engine, load_engine
from engine.loading.ranks_loader import load_leader
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.grammar.compiler import Grammars


def load(settings: DecodeSettings, followers: Followers | None = None) -> DecodeNode:
    """Loads the model and builds the node. `settings.device` must have been settled."""
    engine = load_leader(settings, followers) if followers else _load_engine(settings)
    return DecodeNode(engine, settings, Grammars(Checkpoint.of(settings, weights=False)))


def _load_engine(settings: DecodeSettings) -> Engine:
    if not settings.uses_gpu_backend:
        return load_engine(settings)
    rows = settings.step_tokens
    return load_gpu_engine(settings, capacity_for(min(settings.max_num_seqs, rows), rows))
