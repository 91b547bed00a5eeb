"""The limit on open files, of which each connection is one.

At the limit, uvloop accepts a connection and closes it at once, and tells no one.
"""

import asyncio
import errno
import logging
import math
import os
import resource
import time

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_REPEAT_SECONDS = 60
_warned_at = -math.inf


def raise_limit() -> None:
    """Raises the soft limit to the hard one. The usual 1024 is below the requests that may wait."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def warn_if_at_limit() -> None:
    """Logs a warning if no further file can be opened, at most once a minute."""
    global _warned_at
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError as error:
        if error.errno == errno.EMFILE and time.monotonic() - _warned_at > _REPEAT_SECONDS:
            _warned_at = time.monotonic()
            log.warning(
                "This process is at its limit of %d open files, so new connections fail. Raise "
                "it with `ulimit -n`, Docker's `--ulimit nofile` or systemd's LimitNOFILE.",
                resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            )


async def watch() -> None:
    """Keeps looking, since gRPC accepts its connections out of Python's sight."""
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        warn_if_at_limit()
