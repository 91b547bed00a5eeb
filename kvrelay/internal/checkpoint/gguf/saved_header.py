"""A remote GGUF file's header, kept on disk for a router, which needs nothing else."""

import json
import tempfile
from pathlib import Path

from kvrelay.internal.checkpoint.gguf.header import Header, TensorInfo
from kvrelay.internal.errors import SetupError

SUFFIX = ".header-v1.json"


def save(header: Header, path: Path) -> None:
    """Writes it whole or not at all, since several processes may start at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        unfinished = Path(folder, "header")
        unfinished.write_text(json.dumps(vars(header)))
        unfinished.replace(path)


def load(path: Path) -> Header:
    try:
        saved = json.loads(path.read_bytes())
        tensors = {name: TensorInfo(*fields) for name, fields in saved["tensors"].items()}
        return Header(saved["name"], saved["metadata"], tensors)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Delete it, and try again.") from error
