"""Downloads a model's files from Hugging Face, or finds them in its cache."""

import errno
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_token, snapshot_download

from kvrelay.internal.errors import SetupError


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the snapshot, which is named for its commit. A cached one needs no network."""
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # its HTTP library, and so its errors, differ by release
        raise SetupError(_explain(model, revision, error)) from error


def list_files(model: str, revision: str | None) -> list[str]:
    """Lists a repository's files, to explain a failure. It is empty if the Hub does not say."""
    try:
        files = HfApi().model_info(model, revision=revision, timeout=10).siblings
    except Exception:
        return []
    return [file.rfilename for file in files or ()]


def _explain(model: str, revision: str | None, error: Exception) -> str:
    cause = error.__cause__ or error
    if any(isinstance(each, errors.GatedRepoError) for each in (error, cause)):
        terms = f"Accept its terms at https://huggingface.co/{model}"
        if get_token():
            return f"{model} is gated, and the token has no access. {terms}, as the token's owner."
        return f"{model} is gated, and no token is set. {terms}, and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision}. Check --revision."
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
    reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    return (
        f"Cannot download {model} from {constants.ENDPOINT}: {reason}. "
        "Check the name and the network, or give a folder."
    )
