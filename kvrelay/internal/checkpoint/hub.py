"""Downloads a model's files from Hugging Face, or finds them in its cache."""

import errno
import logging
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, constants, errors, get_token, snapshot_download

from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the snapshot, which is named for its commit. A cached one needs no network.

    The library's own look-up has no timeout, so it is only used when there is something to fetch.
    """
    cached = _cached(model, revision, patterns)
    try:
        info = look_up(model, revision)
        if cached and _is_up_to_date(cached, info, patterns):
            return cached
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # its HTTP library, and so its errors, differ by release
        if not cached or isinstance(error, errors.RevisionNotFoundError):
            raise SetupError(explain(model, revision, error)) from error
        warn_of_cached_copy(model, error)
        return cached


def warn_of_cached_copy(model: str, error: Exception) -> None:
    if not constants.HF_HUB_OFFLINE:
        log.warning("Using the cached %s, since the Hub failed: %s", model, _reason(error))


def list_files(model: str, revision: str | None) -> list[str]:
    """Lists a repository's files, to explain a failure. It is empty if the Hub does not say."""
    try:
        files = look_up(model, revision).siblings
    except Exception:
        return []
    return [file.rfilename for file in files or ()]


def look_up(model: str, revision: str | None) -> ModelInfo:
    return HfApi().model_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def snapshot(model: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Returns the cached snapshot, if there is one. It may lack what is asked for."""
    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, local_files_only=True
            )
        )
    except (OSError, ValueError):
        return None


def _cached(model: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Returns the cached snapshot, or None if it lacks what is asked for."""
    folder = snapshot(model, revision, patterns)
    # Not every release of the library checks that it has the files.
    return folder if folder and any(any(folder.glob(pattern)) for pattern in patterns) else None


def _is_up_to_date(cached: Path, info: ModelInfo, patterns: list[str]) -> bool:
    names = [file.rfilename for file in info.siblings or ()]
    wanted = [name for name in names if any(fnmatchcase(name, each) for each in patterns)]
    return cached.name == info.sha and all((cached / name).exists() for name in wanted)


def _reason(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__


def explain(model: str, revision: str | None, error: Exception) -> str:
    cause = error.__cause__ or error
    if any(isinstance(each, errors.GatedRepoError) for each in (error, cause)):
        terms = f"Accept its terms at https://huggingface.co/{model}"
        if get_token():
            return f"{model} is gated, and the token has no access. {terms}, as the token's owner."
        return f"{model} is gated, and no token is set. {terms}, and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision}. Check --revision."
    if "/" not in model and (":" in model or isinstance(error, errors.RepositoryNotFoundError)):
        return (
            f"{model} is neither a folder nor a Hugging Face id, which is OWNER/NAME. If it is "
            f"Ollama's, give the file after FROM in `ollama show --modelfile {shlex.quote(model)}`"
            ", or a GGUF on Hugging Face as OWNER/REPO:Q4_K_M."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{model} is neither a folder nor a Hugging Face id. A private one needs HF_TOKEN."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return (
            f"Cannot download {model} into {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Set HF_HOME to a folder that is writable and has room."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f"{model} is not all in Hugging Face's cache, and HF_HUB_OFFLINE is set. "
            "Unset it, or give a folder."
        )
    return (
        f"Cannot download {model} from {constants.ENDPOINT}: {_reason(error)}. "
        "Check the name and the network, or give a folder."
    )
