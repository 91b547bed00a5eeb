"""GGUF files on Hugging Face: which one REPO:QUANT means, and its header without the rest."""

import glob
import io
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from kvrelay.internal.checkpoint import hub
from kvrelay.internal.checkpoint.gguf import saved_header
from kvrelay.internal.checkpoint.gguf.header import part_names, read_headers
from kvrelay.internal.errors import SetupError

_RANGE_BYTES = 1 << 20


def find(
    repo: str, quant: str, revision: str | None, *, weights: bool, check: Callable[[Path], object]
) -> Path:
    """Returns a model's first file, or without `weights` perhaps only its saved header.

    `check` is given the header before the file is downloaded.
    """
    try:
        info = hub.look_up(repo, revision)
    except Exception as error:  # its HTTP library, and so its errors, differ by release
        cached = _cached(repo, quant, revision, weights)
        if not cached or isinstance(error, errors.RevisionNotFoundError):
            raise SetupError(hub.explain(repo, revision, error)) from error
        hub.warn_of_cached_copy(repo, error)
        return cached
    names = part_names(_choose(repo, quant, [file.rfilename for file in info.siblings or ()]))
    if not _downloaded(repo, str(info.sha), names):
        header = _fetch_header(repo, revision, str(info.sha), names)
        if not weights:
            return header
        check(header)
    return hub.download(repo, revision, list(map(glob.escape, names))) / names[0]


def _choose(repo: str, quant: str, files: Collection[str]) -> str:
    """Returns the first file of the one model that `quant` names."""
    found = _matching(quant, files)
    if len(found) == 1:
        return found[0]
    if not (listed := ", ".join(found or _models(files))):
        raise SetupError(f"{repo} has no GGUF files. Leave out :{quant}.")
    problem = f"several files for {quant}" if found else f"no file for {quant}"
    raise SetupError(f"{repo} has {problem}. After the colon, give the end of one of: {listed}.")


def _matching(quant: str, files: Collection[str]) -> list[str]:
    """Returns the models whose names end in `quant`, or else those that have it as a word."""
    if quant in _models(files):  # a whole name, which may also be the end of another
        return [quant]
    wanted = re.escape(quant.lower().removesuffix(".gguf"))
    for ending in (r"(-\d{5}-of-\d{5})?\.gguf$", "[-.]"):
        pattern = re.compile(rf"(^|[-_./]){wanted}{ending}", re.IGNORECASE)
        if found := [name for name in _models(files) if pattern.search(name)]:
            return found
    return []


def _models(files: Collection[str]) -> list[str]:
    ggufs = (name for name in files if name.lower().endswith(".gguf"))
    return sorted({part_names(name)[0] for name in ggufs if "mmproj" not in name.lower()})


def _downloaded(repo: str, commit: str, names: list[str]) -> bool:
    folder = hub.snapshot(repo, commit, [])
    return folder is not None and all((folder / name).exists() for name in names)


def _cached(repo: str, quant: str, revision: str | None, weights: bool) -> Path | None:
    """Returns what an earlier start has left: the files, or else the newest saved header."""
    if folder := hub.snapshot(repo, revision, []):
        files = [str(path.relative_to(folder)) for path in folder.rglob("*")]
        if len(found := _matching(quant, files)) == 1:
            return folder / found[0]
    if weights:
        return None
    saved = _header_folder(repo, revision).rglob(f"*{saved_header.SUFFIX}")
    headers = {str(path).removesuffix(saved_header.SUFFIX): path for path in saved}
    paths = [headers[name] for name in _matching(quant, headers)]
    return max(paths, key=lambda path: path.stat().st_mtime, default=None)


def _header_folder(repo: str, revision: str | None) -> Path:
    name = quote(f"{repo}@{revision or constants.DEFAULT_REVISION}", safe="")
    return Path(constants.HF_ASSETS_CACHE, "kvrelay", name)


def _fetch_header(repo: str, revision: str | None, commit: str, names: list[str]) -> Path:
    def open_file(name: str) -> io.BufferedReader:
        url = hf_hub_url(repo, name.removeprefix(f"{repo}/"), revision=commit)
        return io.BufferedReader(_RemoteFile(url), _RANGE_BYTES)

    path = _header_folder(repo, revision) / commit / (Path(names[0]).name + saved_header.SUFFIX)
    try:
        if not path.exists():
            saved_header.save(read_headers([f"{repo}/{name}" for name in names], open_file), path)
        path.touch()  # `_cached` takes the last that was used
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(hub.explain(repo, revision, error)) from error
    return path


class _RemoteFile(io.RawIOBase):
    """A file that is read with HTTP's range requests."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._size = 0
        self._get(1)  # whose reply has the size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._get(len(buffer)) if self._position < self._size else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _get(self, count: int) -> bytes:
        wanted = {"Range": f"bytes={self._position}-{self._position + count - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        headers = build_hf_headers() | wanted
        with get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=timeout
        ) as response:
            hf_raise_for_status(response)
            if "Content-Range" not in response.headers:
                raise OSError("the server does not send parts of files")
            self._size = int(response.headers["Content-Range"].rpartition("/")[2])
            return bytes(response.read())
