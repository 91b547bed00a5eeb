"""The sampling that a request gets where it names none."""

import json
import logging

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from router.errors import InvalidRequest
from router.requests.options import SamplingOptions
from router.requests.schema import Json
from router.settings import RouterSettings

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"


def sampling_overrides(settings: RouterSettings) -> Json:
    """Reads --override-generation-config, and refuses a key that it cannot set."""
    overrides = json.loads(settings.override_generation_config)
    known = SamplingOptions.model_fields
    if unknown := overrides.keys() - known:
        raise SetupError(
            f"--override-generation-config cannot set {min(unknown)}, only {', '.join(known)}."
        )
    return dict(overrides)


def suppressed_token_ids(checkpoint: Checkpoint, vocab_size: int) -> frozenset[int]:
    """Returns the tokens that the model must not write, such as Gemma 4 12B's `<audio|>`."""
    listed = checkpoint.read_json(_FILE, required=False).get("suppress_tokens") or []
    if type(listed) is not list or any(type(each) is not int for each in listed):
        raise SetupError(f"{_FILE} needs suppress_tokens, as a list of token ids.")
    return frozenset(each for each in listed if 0 <= each < vocab_size)


def sampling_defaults(checkpoint: Checkpoint, settings: RouterSettings) -> SamplingOptions:
    overrides = sampling_overrides(settings)
    match settings.generation_config:
        case "auto":
            saved = checkpoint.read_json(_FILE, required=False)
        case "vllm":
            saved = {}
        case folder:
            saved = Checkpoint.find(folder, weights=False).read_json(_FILE)
    try:
        defaults = SamplingOptions.parse(saved | overrides)
    except InvalidRequest as error:
        raise SetupError(
            f"A sampling default is wrong. {error} Set it with --override-generation-config."
        ) from error
    if changed := defaults.model_dump(exclude_defaults=True):
        logger.info("Sampling defaults: %s", json.dumps(changed))
    return defaults
