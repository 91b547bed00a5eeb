"""Where a request says that a picture is: in the request itself, or at a URL."""

import binascii
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from kvrelay.internal.pictures.decoding import UnreadablePicture

_URL_SAFE_BASE64 = bytes.maketrans(b"-_", b"+/")
_LONGEST_MEDIA_TYPE = 256


@dataclass(frozen=True)
class PictureSource:
    """A picture of which nothing has been read or checked yet."""

    location: str | bytes = field(repr=False)  # a URL, or the file itself
    kind: str  # its part's type, in the client's API
    param: str  # its message's place in the request
    refusable: bool  # whether a model that takes no pictures refuses it, or reads a note

    @property
    def remote_url(self) -> str | None:
        """Its URL, unless the file is in the request."""
        location = self.location
        return location if isinstance(location, str) and location[:5].lower() != "data:" else None

    def inline_file(self) -> bytes:
        """Returns the file that is in the request. Its bytes say its format, and no media type."""
        if isinstance(self.location, bytes):
            return self.location
        comma = self.location.find(",", 0, _LONGEST_MEDIA_TYPE)
        if comma < 0 or not self.location[:comma].lower().endswith(";base64"):
            raise UnreadablePicture("should have a URL such as data:image/png;base64,iVBOR")
        return _from_base64(self.location[comma + 1 :])


def picture_url(part: object) -> str | None:
    """Returns the URL of a content part in any API's form, or None if the part is no picture."""
    match part:
        case {
            "type": "image_url" | "input_image" | "computer_screenshot",
            "image_url": str(url) | {"url": str(url)},
        }:
            return url
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return url
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
    return None


def _from_base64(text: str) -> bytes:
    """Decodes either alphabet, with or without line breaks, padding and percent signs."""
    escapes = text.count("%")
    encoded = unquote_to_bytes(text) if 0 < escapes <= len(text) // 8 else text.encode()
    digits = encoded.translate(_URL_SAFE_BASE64, delete=b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise UnreadablePicture("is not valid base64") from None
