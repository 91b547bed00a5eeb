"""The node behind `kvrelay decode`."""

import logging
from dataclasses import replace

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from decode_node.speculation.checkpoint import about_draft
from decode_node.speculation.config import draft_model_config
from decode_node.speculation.loading import open_draft
from decode_node.speech import SpeechDecoderNode
from decode_node.step.model_runner import capacity_for
from engine.backends.ranks.link import Followers
from engine.loading.loaded_model import LoadedModel
from engine.loading.loader import load_gpu_model, load_model
from engine.loading.speech import load_whisper
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import task_of
from kvrelay.internal.grammar.compiler import Grammars

log = logging.getLogger(__name__)


def load(
    settings: DecodeSettings, followers: Followers | None = None
) -> DecodeNode | SpeechDecoderNode:
    """Loads the model and builds the node. `settings.device` must have been settled."""
    checkpoint = Checkpoint.of(settings, weights=False)
    if task_of(checkpoint, settings.task) == "transcribe":
        return _load_speech_node(settings)
    return DecodeNode(load_models(settings, followers), settings, Grammars(checkpoint))


def load_models(settings: DecodeSettings, followers: Followers | None = None) -> LoadedModel:
    """Loads the model, with its draft model if --speculative-config names one."""
    config = draft_model_config(settings.speculative_config)
    if not config:
        return _load_target(settings, followers)
    draft = open_draft(settings, config, settings.step_tokens)
    target = _load_target(replace(settings, draft_memory_bytes=draft.memory_bytes), followers)
    with about_draft(config.model):
        return replace(target, draft=draft.load(target))


def _load_speech_node(settings: DecodeSettings) -> SpeechDecoderNode:
    """What is for text is only warned of, since `serve` gives all its models the same flags."""
    if settings.device != "cpu":
        log.warning("A model that transcribes runs on the CPU, and not on %s.", settings.device)
    if settings.speculative_config:
        log.warning("A model that transcribes does not speculate.")
    return SpeechDecoderNode(load_whisper(settings, settings.max_num_seqs), settings)


def _load_target(settings: DecodeSettings, followers: Followers | None) -> LoadedModel:
    if settings.device == "cpu":
        return load_model(settings, followers)
    rows = settings.step_tokens
    return load_gpu_model(settings, capacity_for(min(settings.max_num_seqs, rows), rows))
