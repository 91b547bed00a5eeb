"""The node behind `kvrelay prefill`."""

from engine.backends.ranks.link import Followers
from engine.loading.encoder import load_encoder
from engine.loading.loader import load_model
from engine.loading.speech import load_whisper
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import encoder_spec, task_of
from prefill_node.encode.service import EncodeNode
from prefill_node.heap import retain_freed_buffers
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from prefill_node.speech import SpeechEncoderNode


def load(
    settings: PrefillSettings, followers: Followers | None = None
) -> PrefillNode | EncodeNode | SpeechEncoderNode:
    checkpoint = Checkpoint.of(settings, weights=False)
    if task_of(checkpoint, settings.task) == "transcribe":
        return SpeechEncoderNode(load_whisper(settings), settings)
    if spec := encoder_spec(checkpoint, settings.task):
        return EncodeNode(load_encoder(settings, spec), settings)
    model = load_model(settings, followers)
    retain_freed_buffers()
    return PrefillNode(model, settings)
