"""Downloads a model once for all its processes, and refuses early what they would refuse late."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from decode_node.speculation.checkpoint import fetch_draft
from decode_node.speculation.config import draft_model_config
from kvrelay.internal.checkpoint.adapters import open_adapters, refuse_adapters
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.speech import is_whisper
from kvrelay.internal.checkpoint.task import EncoderSpec, Task, encoder_spec, task_of
from kvrelay.internal.checkpoint.weight_files import checked_weight_paths
from launcher.settings import ServeSettings

Roles = Mapping[str, ServeSettings]  # one model's settings, as each role sees them


def check_router_flags(settings: ServeSettings) -> None:
    """Checks the router's flags, so that a bad one does not cost a download and a load first."""
    # Imported late, so that --help does not pay for them.
    from router.model.dialect import check_parsers
    from router.model.sampling_defaults import sampling_overrides

    sampling_overrides(settings)
    check_parsers(settings.tool_call_parser, settings.reasoning_parser)


def fetch_model(roles: Roles) -> tuple[Roles, Task]:
    """Returns settings with which children get the folder, and the API keeps the name."""
    settings = roles["decode"]
    weights = settings.load_format != "dummy"
    ranks = {each.tensor_parallel_size for each in roles.values()}
    check = partial(_refuse_unsupported, ranks=ranks)

    def read_encoder() -> EncoderSpec | None:
        return encoder_spec(Checkpoint.of(settings, weights=False), settings.task)

    open_adapters(settings.lora_modules)  # refused before a long download
    draft = draft_model_config(settings.speculative_config)
    task = task_of(Checkpoint.of(settings, weights=False), settings.task)
    if draft and task == "generate":  # refused before a long download
        fetched = fetch_draft(settings, draft, check)
        decode = dataclasses.replace(settings, speculative_config=fetched.as_json())
        roles = {**roles, "decode": decode}
    checkpoint = Checkpoint.of(
        settings, weights=weights, check=lambda config: check(config, encoder=read_encoder())
    )
    checkpoint.config_digest()  # one error here, instead of one from each child
    encoder = encoder_spec(checkpoint, settings.task)
    if weights:
        checked_weight_paths(checkpoint)
    folder = str(checkpoint.folder)
    roles = {
        role: dataclasses.replace(each, model=folder, model_root=settings.model, revision=None)
        for role, each in roles.items()
    }
    if task != "generate":
        refuse_adapters(settings.lora_modules)
    if encoder:
        roles = {role: _within_limit(each, encoder) for role, each in roles.items()}
    return roles, task


def _within_limit(settings: ServeSettings, encoder: EncoderSpec) -> ServeSettings:
    """Drops a --max-model-len above an encoder's short limit, as one for a chat model would be."""
    if encoder.max_tokens and (settings.max_model_len or 0) > encoder.max_tokens:
        return dataclasses.replace(settings, max_model_len=None)
    return settings


def _refuse_unsupported(
    config: dict[str, Any], ranks: set[int], encoder: EncoderSpec | None = None
) -> None:
    """Refuses a model before its weights are downloaded. Only that is worth loading torch."""
    from engine.backends.ranks.split import check_fit
    from engine.loading.opened_model import supported_config
    from engine.models.encoders import read_encoder_config
    from engine.models.whisper import read_whisper_config

    if is_whisper(config):
        read_whisper_config(config)
        return
    if encoder:
        read_encoder_config(config, encoder)
        return
    for count in ranks:
        check_fit(supported_config(config).record(), count)
