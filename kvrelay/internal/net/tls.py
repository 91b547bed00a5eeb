"""Certificate files, checked at start-up, since grpcio does not say what is wrong with one."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

from kvrelay.internal.errors import SetupError


class Tls(NamedTuple):
    """A certificate and its key, in PEM. With an authority, each end must be signed by it."""

    certificate: bytes
    key: bytes
    authority: bytes | None

    @classmethod
    def load(cls, certificate: str, key: str, authority: str | None = None) -> Self:
        def refuse_password() -> NoReturn:
            raise SetupError(f"The key {key} is encrypted. Give one without a passphrase.")

        tls = cls(
            read_file(certificate), read_file(key), read_file(authority) if authority else None
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certificate, key, refuse_password)
        except ssl.SSLError as error:
            raise SetupError(
                f"{certificate} and {key} are not a PEM certificate and its key."
            ) from error
        try:
            if authority:
                context.load_verify_locations(authority)
        except ssl.SSLError as error:
            raise SetupError(f"{authority} holds no PEM certificate.") from error
        return tls


def read_file(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
