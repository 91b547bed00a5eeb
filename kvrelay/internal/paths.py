"""Paths as users write them, and the files in which the kernel describes the machine."""

from pathlib import Path

from kvrelay.internal.errors import SetupError


def user_path(text: str) -> Path:
    """Expands a leading `~`, which no shell has done in a config file or after `--flag=`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise SetupError(f"{text} begins with a home folder that does not exist.") from None


def read_or_empty(path: Path) -> str:
    """Reads a file of /sys or /proc. Returns "" if it is missing, as many are on some machines."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
