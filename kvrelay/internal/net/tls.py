"""Certificate files, checked at start-up, since grpcio does not say what is wrong with one."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import grpc

from kvrelay.internal.errors import SetupError


class Tls(NamedTuple):
    """In PEM. With an authority it is mutual: each end must be signed by it."""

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

    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.certificate)], self.authority, require_client_auth=bool(self.authority)
        )

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)


def read_file(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
