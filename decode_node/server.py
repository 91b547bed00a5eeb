"""The node behind `kvrelay decode`."""

from dataclasses import replace

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from decode_node.speculation.checkpoint import about_draft
from decode_node.speculation.config import draft_model_config
from decode_node.speculation.loading import open_draft
from decode_node.step.model_runner import capacity_for
from engine.backends.ranks.link import Followers
from engine.loading.loaded_model import LoadedModel
from engine.loading.loader import load_gpu_model, load_model
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.grammar.compiler import Grammars


def load(settings: DecodeSettings, followers: Followers | None = None) -> DecodeNode:
    """Loads the model and builds the node. `settings.device` must have been settled."""
    model = load_models(settings, followers)
    return DecodeNode(model, settings, Grammars(Checkpoint.of(settings, weights=False)))


def load_models(settings: DecodeSettings, followers: Followers | None = None) -> LoadedModel:
    """Loads the model, with its draft model if --speculative-config names one."""
    config = draft_model_config(settings.speculative_config)
    if not config:
        return _load_target(settings, followers)
    draft = open_draft(settings, config, settings.step_tokens)
    target = _load_target(replace(settings, draft_memory_bytes=draft.memory_bytes), followers)
    with about_draft(config.model):
        return replace(target, draft=draft.load(target))


def _load_target(settings: DecodeSettings, followers: Followers | None) -> LoadedModel:
    if settings.device == "cpu":
        return load_model(settings, followers)
    rows = settings.step_tokens
    return load_gpu_model(settings, capacity_for(min(settings.max_num_seqs, rows), rows))
