import asyncio
import os
import sys
from asyncio.subprocess import PIPE
from typing import NamedTuple

from tests.router.conftest import model_folder, node, rig, served_model  # noqa: F401 (fixtures)


class Ran(NamedTuple):
    status: int
    out: str
    err: str


async def kvrelay(*words, typed="", terminal=None, **variables):
    """Pipes `typed` in, unless stdin is to be a `terminal`."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "launcher", *map(str, words)),
        env=os.environ | variables,
        stdin=terminal or PIPE,
        stdout=PIPE,
        stderr=PIPE,
    )
    out, err = await process.communicate(None if terminal else typed.encode())
    return Ran(process.returncode, out.decode(), err.decode())
