"""Tells whether a model's files have changed, without reading them."""

import os

from kvrelay.internal.paths import user_path

# Of the files that make a model. A log or a config file may lie in the same folder.
_SUFFIXES = (".json", ".jinja", ".safetensors", ".gguf")


def files_stamp(name: str) -> list[tuple[str, int, int]]:
    """Returns the real path, size and time of a file, or of a folder's model files.

    It is empty for a name that is no path here, such as a Hugging Face id.
    """
    path = user_path(name)
    try:
        files = [p for p in path.iterdir() if p.suffix in _SUFFIXES] if path.is_dir() else [path]
        stats = {os.path.realpath(file): file.stat() for file in files}
    except OSError:
        return []
    return sorted((real, stat.st_size, stat.st_mtime_ns) for real, stat in stats.items())
