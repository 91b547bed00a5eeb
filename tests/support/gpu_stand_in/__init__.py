"""Plays a GPU on the CPU, so that the GPU's path is tested without a card.

In this process, use `device.StandIn` or `device.standing_in`. For `kvrelay` commands, add
`environment()` to theirs, and give them `--device cuda`.
"""

import os
from pathlib import Path

_FOLDER = Path(__file__).parent


def environment() -> dict[str, str]:
    """Returns the variables with which child processes find the stand-in, and no real card."""
    paths = [_FOLDER / "site", _FOLDER.parents[2], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
