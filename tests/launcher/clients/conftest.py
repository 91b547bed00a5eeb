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


async def kvrelay(*words, typed="", **variables):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "launcher", *map(str, words)),
        env=os.environ | variables,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
    )
    out, err = await process.communicate(typed.encode())
    return Ran(process.returncode, out.decode(), err.decode())
