"""Reads a multipart form with one recording in it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from router.api.http.transport.connection import Connection
from router.errors import InvalidRequest
from router.media.sound import Recording
from router.requests.spool import as_recording, needing_disk

_MAX_FIELDS = 64
_MAX_FIELD_BYTES = 64 << 10


@dataclass(frozen=True)
class Form:
    fields: dict[str, list[str]]  # a name may repeat
    recording: Recording  # the field `file`, which lasts as long as the request


async def read_form(connection: Connection) -> Form:
    """Reads the body. Raises ClientDisconnect if it is cut short."""
    form = await _parse(connection)
    fields: dict[str, list[str]] = {}
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            connection.ticket.resources.callback(value.file.close)
        else:
            fields.setdefault(name, []).append(value)
    upload = form.get("file")
    if not isinstance(upload, UploadFile):
        message = "file: The form should have a file of this name, as from curl -F file=@talk.mp3."
        raise InvalidRequest(message, param="file")
    return Form(fields, as_recording(upload.file))


async def _parse(connection: Connection) -> FormData:
    if not connection.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("The body should be multipart/form-data, with a file in `file`.")
    async with aclosing(_counted_chunks(connection)) as chunks:
        parser = MultiPartParser(connection.headers, chunks, max_files=1, max_fields=_MAX_FIELDS)
        parser.max_part_size = _MAX_FIELD_BYTES
        try:
            with needing_disk():
                return await parser.parse()
        except (MultiPartException, FormParserError) as error:
            raise InvalidRequest(f"The form cannot be read: {error}") from error


async def _counted_chunks(connection: Connection) -> AsyncGenerator[bytes, None]:
    ticket = connection.ticket
    async with aclosing(connection.body_chunks(ticket.max_upload_bytes)) as chunks:
        async for chunk in chunks:
            ticket.add_upload_bytes(len(chunk))
            yield chunk
    ticket.end_wait()
