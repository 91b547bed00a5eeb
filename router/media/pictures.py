"""Turns a request's picture sources into checked pictures, within the limits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.internal.pictures import decoding
from kvrelay.internal.pictures.picture import Picture
from kvrelay.internal.units import format_size
from router.errors import InvalidMedia, InvalidRequest, MediaTooLarge
from router.media.caps import Caps
from router.media.sources import PictureSource

MAX_PICTURES = 200
MAX_TOTAL_PIXELS = 1_000_000_000
_MEMORY_BYTES = 2 << 30  # the largest WebP takes 1.3 GB
_CPU_SECONDS = 30


class RemotePicture(NamedTuple):
    url: str
    param: str


class PicturesPending(InvalidRequest):
    """Asks for the request to be read again, in a helper, and with these files fetched."""

    def __init__(self, remote: Sequence[RemotePicture]) -> None:
        super().__init__("The pictures have not been fetched.")
        self.remote = remote


@dataclass(frozen=True)
class PictureReader:
    max_bytes: int  # of all the files together
    downloads: Mapping[str, bytes] | None  # by URL. None outside a helper, where nothing is decoded

    def read(self, sources: Sequence[PictureSource]) -> list[Picture]:
        """Checks every limit on all the files, and only then decodes each of them once."""
        if len(sources) > MAX_PICTURES:
            message = f"The request has {len(sources)} pictures, and the limit is {MAX_PICTURES}."
            raise InvalidRequest(message, param=sources[MAX_PICTURES].param)
        files = self._files(sources)
        if sum(map(len, files)) > self.max_bytes:
            raise too_many_bytes(self.max_bytes)
        with Caps("The pictures", memory_bytes=_MEMORY_BYTES, cpu_seconds=_CPU_SECONDS).enforced():
            _check_headers(sources, files)
            checked: dict[bytes, Picture] = {}
            for index, file in enumerate(files):
                with _naming(sources, index):
                    checked[file] = checked.get(file) or decoding.check_picture(file)
        return [checked[file] for file in files]

    def _files(self, sources: Sequence[PictureSource]) -> list[bytes]:
        remote = [RemotePicture(s.remote_url, s.param) for s in sources if s.remote_url is not None]
        if self.downloads is None or any(each.url not in self.downloads for each in remote):
            raise PicturesPending(remote)
        files = []
        for index, source in enumerate(sources):
            url = source.remote_url
            with _naming(sources, index):
                files.append(source.inline_file() if url is None else self.downloads[url])
        return files


def too_many_bytes(limit: int) -> MediaTooLarge:
    return MediaTooLarge(
        f"The pictures are larger in all than this server's limit of {format_size(limit)} "
        "(--max-picture-bytes)."
    )


def _check_headers(sources: Sequence[PictureSource], files: Sequence[bytes]) -> None:
    pixels = 0
    for index, file in enumerate(files):
        with _naming(sources, index):
            pixels += decoding.stated_pixels(file)
        if pixels > MAX_TOTAL_PIXELS:
            raise MediaTooLarge(
                f"The pictures have more in all than the limit of {MAX_TOTAL_PIXELS:,} pixels."
            )


@contextmanager
def _naming(sources: Sequence[PictureSource], index: int) -> Iterator[None]:
    """Gives a fault of this picture its status and its place in the request."""
    try:
        yield
    except decoding.UnreadablePicture as error:
        param = sources[index].param
        subject = f"Picture {index + 1} of the request" if len(sources) > 1 else "The picture"
        kind = MediaTooLarge if isinstance(error, decoding.OversizedPicture) else InvalidMedia
        raise kind(f"{param}: {subject} {error}.", param=param) from error
