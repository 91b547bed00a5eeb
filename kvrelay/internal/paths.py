"""Paths as users write them."""

from pathlib import Path

from kvrelay.internal.errors import SetupError


def user_path(text: str) -> Path:
    """Expands a leading `~`, which no shell has done in a config file or after `--flag=`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise SetupError(f"{text} begins with a home folder that does not exist.") from None
