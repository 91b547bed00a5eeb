"""Ids of tool calls. Mistral's templates take only short ones: nine letters and digits."""

import hashlib
import re
import secrets
import string

_SHORT = re.compile(r"[A-Za-z0-9]{9}")
_LETTERS = string.ascii_letters + string.digits


def new() -> str:
    return f"call_{secrets.token_hex(12)}"


def new_short() -> str:
    return shorten(new())


def shorten(call_id: str) -> str:
    """Returns a short id for any id.

    It is always the same for one id, so a result still matches its call, and a prompt its cache.
    """
    if _SHORT.fullmatch(call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode(errors="replace")).digest()
    return "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest[:9])
