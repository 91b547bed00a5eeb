"""Finds a draft model's files, and refuses one that cannot serve. It loads no torch."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from decode_node.speculation.config import DraftModelConfig
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.checkpoint import Check, Checkpoint
from kvrelay.internal.checkpoint.weight_files import checked_weight_paths
from kvrelay.internal.errors import SetupError


def fetch_draft(
    settings: EngineSettings, config: DraftModelConfig, check: Check
) -> DraftModelConfig:
    """Checks the draft model against the target, and only then downloads its weights.

    Returns the config with the draft's folder in place of its name.
    """
    if settings.tensor_parallel_size > 1:
        raise SetupError(
            "A draft model in --speculative-config cannot be used with --tensor-parallel-size. "
            """Leave one of them out, or use '{"method": "ngram"}'."""
        )
    target = _vocabulary(Checkpoint.of(settings, weights=False))
    with about_draft(config.model):
        draft = Checkpoint.find(config.model, config.revision, weights=False)
        if difference := _difference(target, _vocabulary(draft)):
            raise SetupError(
                f"It has another vocabulary than {settings.model}: {difference}. "
                "Give a smaller model of the same family."
            )
        draft.config_digest()  # reads config.json
        if settings.load_format != "dummy":
            draft = Checkpoint.find(config.model, config.revision, weights=True, check=check)
            checked_weight_paths(draft)
    return replace(config, model=str(draft.folder), revision=None)


@contextlib.contextmanager
def about_draft(name: str) -> Iterator[None]:
    """Makes a SetupError say that it is about the draft model, and not the target."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"Cannot use the draft model {name}. {error}") from error


def _vocabulary(checkpoint: Checkpoint) -> dict[int, str | None]:
    """Returns each id's token, or None for a token that was added to the trained vocabulary.

    The models of one family often name their added tokens differently. That costs a few drafts.
    """
    spec = checkpoint.read_json("tokenizer.json")
    try:
        vocab = spec["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram's, of pieces with their scores
            vocab = {piece: token_id for token_id, (piece, _) in enumerate(vocab)}
        trained = {token_id: token for token, token_id in vocab.items()}
        return trained | {token["id"]: None for token in spec.get("added_tokens") or ()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise SetupError(f"{checkpoint.folder}/tokenizer.json holds no vocabulary.") from None


def _difference(target: dict[int, str | None], draft: dict[int, str | None]) -> str | None:
    """Describes the first id whose trained token the two do not share, if there is one."""
    for token_id in sorted(target.keys() | draft.keys()):
        tokens = [vocabulary.get(token_id, "") for vocabulary in (draft, target)]
        if None not in tokens and tokens[0] != tokens[1]:
            own, wanted = (repr(token) if token else "missing" for token in tokens)
            return f"token {token_id} is {own} in the draft, and {wanted} in the target"
    return None
