"""Reads the files that users ask about: text, PDFs and pictures."""

import base64
import codecs
import contextlib
import io
import logging
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path
from kvrelay.internal.units import format_size
from launcher.clients.notes import note

MOST_BYTES = 64 << 20

_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_ASSUMED_ENCODING = "cp1252"


class Document(NamedTuple):
    name: str
    content: str  # the text, or a picture's data URL
    is_picture: bool = False

    def describe(self) -> str:
        if self.is_picture:
            return f"{self.name}: a picture of {format_size(len(self.content) * 3 // 4)}"
        return f"{self.name}: {len(self.content):,} characters"


def find_files(name: str) -> list[Path]:
    """Returns the file, or all in a folder and below it that are not hidden, in order."""
    root = user_path(name)
    if not _is_folder(root):
        return [root]
    shown = (p for p in root.rglob("*") if not any(n[0] == "." for n in p.relative_to(root).parts))
    return sorted(path for path in shown if path.is_file())


def read_documents(name: str, encoding: str | None) -> list[Document]:
    """Reads a file, or a folder's files. Of a folder, it skips those that it cannot read."""
    if not _is_folder(user_path(name)):
        return [read_document(user_path(name), encoding)]
    documents = []
    for path in find_files(name):
        try:
            documents.append(read_document(path, encoding))
        except SetupError as error:
            note(f"Skipped: {error}", "yellow")
    if not documents:
        raise SetupError(f"The folder {name} has no text file, PDF or picture.")
    return documents


def read_document(path: Path, encoding: str | None) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    return parse_document(data, path, encoding)


def parse_document(data: bytes, path: Path, encoding: str | None) -> Document:
    """Goes by the content, and not by the name."""
    if len(data) > MOST_BYTES:
        raise SetupError(f"{path} is larger than {MOST_BYTES >> 20} MiB.")
    name = path.name.encode(errors="replace").decode()  # it may be no Unicode either
    if data.startswith(b"%PDF-"):
        return Document(name, _pdf_text(data, path))
    if media_type := _picture_type(data, path):
        url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
        return Document(name, url, is_picture=True)
    text = decode_text(data, str(path), encoding)
    if not text.strip():
        raise SetupError(f"{path} is empty.")
    return Document(name, text.replace("\r\n", "\n").replace("\r", "\n"))


def decode_text(data: bytes, source: str, encoding: str | None) -> str:
    """Decodes UTF-8, or UTF-16 with its mark. Other text is in `encoding`, or draws a warning."""
    text = None
    if not (encoding and data.isascii()):  # as ISO-2022-JP is, and UTF-16 without its mark
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode("utf-16" if is_wide else "utf-8-sig")
    is_unicode = text is not None
    if text is None:
        text = data.decode(encoding or _ASSUMED_ENCODING, errors="replace")
    if "\0" in text:
        raise SetupError(
            f"{source} is not text, a PDF or a picture. Convert it, or give its --encoding."
        )
    if not is_unicode and not encoding:
        advice = "If that garbles it, give its --encoding, such as cp1251 or shift-jis."
        note(f"{source} is not Unicode, and was read as Windows-1252. {advice}", "yellow")
    elif not is_unicode and "\ufffd" in text:
        note(f"Part of {source} is not {encoding}. Check --encoding.", "yellow")
    return text


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # reading it will say why
        return False


def _picture_type(data: bytes, path: Path) -> str | None:
    """Returns a picture's media type. It reads only the header: the server checks the rest."""
    try:
        return Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS).get_format_mimetype()
    except Image.DecompressionBombError as error:
        raise SetupError(f"{path} has too many pixels. Scale it down.") from error
    except (OSError, ValueError):  # also for a text that begins as a picture does, with BM say
        return None


def _pdf_text(data: bytes, path: Path) -> str:
    import pypdf  # late, since it is slow to import

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it warns of every flaw that it mends
    try:
        pages = [page.extract_text().strip() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError as error:
        raise SetupError(f"{path} needs a password. Save a copy without one.") from error
    except Exception as error:  # a damaged file can raise any kind
        raise SetupError(f"Cannot read the PDF {path}: {error}") from error
    if not any(pages):
        raise SetupError(f"{path} has no text. If it is a scan, give its pages as pictures.")
    if blank := pages.count(""):
        note(f"{path} has no text on {blank} of its {len(pages)} pages. Are they scans?", "yellow")
    text = "\n\n".join(filter(None, pages))
    return text.encode(errors="replace").decode()  # a broken font can give lone surrogates
