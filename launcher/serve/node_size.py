"""A program that sizes CPU nodes without loading any weights. size.py runs it."""

import json
import pickle  # noqa: TID251 (only from the parent of this process)
import sys

from decode_node.settings import DecodeSettings
from decode_node.speculation.config import draft_model_config
from decode_node.speculation.loading import open_draft
from engine.loading.encoder import activation_bytes, open_encoder
from engine.loading.kv_budget import sequence_bytes
from engine.loading.opened_model import OpenedModel
from engine.loading.speech import open_whisper
from engine.loading.targets.cpu import CpuWeights, tower_weights
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.speech import is_whisper
from kvrelay.internal.checkpoint.task import encoder_spec
from kvrelay.internal.errors import SetupError
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from launcher.serve.size import NodeSize

_LEAST_CONTEXT = 8192  # unless the model's limit is lower, or --max-model-len is given


def node_size(settings: EngineSettings) -> NodeSize:
    checkpoint = Checkpoint.of(settings, weights=False)
    if is_whisper(checkpoint.config):
        return _whisper_size(settings)
    encoder = encoder_spec(checkpoint, settings.task)
    model = open_encoder(settings, encoder) if encoder else OpenedModel.of(settings)
    weights = CpuWeights(settings.kernels, model.program, model.source, model.precision)
    if encoder:
        longest = settings.max_model_len or model.config.max_positions
        return NodeSize(weights.private_bytes, activation_bytes(model.program, longest), 0)
    context = settings.max_model_len or min(model.config.max_positions, _LEAST_CONTEXT)
    least_kv = sequence_bytes(settings, model.cache_spec, context + BLOCK_TOKENS)
    own_bytes = model.adapter_bytes
    if tower := tower_weights(settings.kernels, model):
        own_bytes += tower.private_bytes
    if isinstance(settings, DecodeSettings):
        draft = draft_model_config(settings.speculative_config)
        own_bytes += open_draft(settings, draft, settings.step_tokens).memory_bytes if draft else 0
    return NodeSize(weights.private_bytes, own_bytes, settings.kv_cache_memory_bytes or least_kv)


def _whisper_size(settings: EngineSettings) -> NodeSize:
    """The roles share the encoder's weights, so both are given the size of the whole model."""
    decodes = isinstance(settings, DecodeSettings)
    model = open_whisper(
        settings, settings.max_num_seqs if isinstance(settings, DecodeSettings) else 1
    )
    whole = model.whole
    weights = CpuWeights(settings.kernels, whole.program, whole.source, whole.precision)
    return NodeSize(weights.private_bytes, model.activation_bytes + decodes * model.kv_bytes, 0)


def main() -> None:
    sizes = []
    for settings in pickle.load(sys.stdin.buffer):
        try:
            sizes.append(node_size(settings))
        except SetupError as error:
            sys.exit(f"{settings.model_source}: {error}".replace("\n", " "))
    json.dump(sizes, sys.stdout)


if __name__ == "__main__":
    main()
