"""Keeps an uploaded recording: a small one in memory, and a large one in a file without a name."""

import asyncio
import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from router.errors import Unavailable
from router.media.sound import Recording
from router.requests.admission import UPLOAD_MEMORY_BYTES, Ticket


class Spool:
    """Gathers a recording that comes in parts. It lasts as long as the ticket."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._file = SpooledTemporaryFile(UPLOAD_MEMORY_BYTES)  # noqa: SIM115
        ticket.resources.callback(self._file.close)

    async def write(self, part: bytes) -> None:
        self._ticket.add_upload_bytes(len(part))
        with needing_disk():
            await asyncio.to_thread(self._file.write, part)

    def recording(self) -> Recording:
        return as_recording(self._file)


def as_recording(spooled: IO[bytes]) -> Recording:
    with needing_disk():
        if spooled.seek(0, io.SEEK_END) > UPLOAD_MEMORY_BYTES:
            return Recording.in_file(spooled)
        spooled.seek(0)
        return Recording(spooled.read())


@contextmanager
def needing_disk() -> Iterator[None]:
    """Explains a temporary folder that is full, or that cannot be written."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT, errno.EROFS):
            raise
        message = "The router has no room for the upload in its temporary folder (TMPDIR)."
        raise Unavailable(message, code="no_room_for_upload") from error
