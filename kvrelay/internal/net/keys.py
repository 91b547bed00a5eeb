"""Shared secrets: how a caller presents one, and how it is checked."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping


def presented_key(headers: Mapping[str, str]) -> str:
    """Finds the key in HTTP headers or gRPC metadata, where OpenAI or Anthropic clients put it."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    key = key.strip() if scheme.lower() == "bearer" else ""  # a proxy may have added its own
    return key or headers.get("x-api-key", "")


class AcceptedKeys:
    """The keys that a server accepts. With none, everyone is let in."""

    def __init__(self, keys: Iterable[str], refusal: str) -> None:
        self.refusal = refusal
        self.replace(keys)

    def replace(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def admit(self, headers: Mapping[str, str]) -> bool:
        # Digests have one length, and all are compared, so the time says nothing about any key.
        presented = _digest(presented_key(headers))
        matches = [hmac.compare_digest(presented, digest) for digest in self._digests]
        return any(matches) or not matches


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
