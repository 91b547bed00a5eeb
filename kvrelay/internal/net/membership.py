"""How the processes of a mesh know each other: a shared token, mutual TLS, or both."""

from dataclasses import dataclass, field
from typing import Self

import grpc

from kvrelay.internal.errors import SetupError
from kvrelay.internal.net import rpc, sockets
from kvrelay.internal.net.keys import AcceptedKeys
from kvrelay.internal.net.tls import Tls, read_file
from kvrelay.internal.settings import CommonSettings, NodeSettings, parse_secret

# Nodes are called at addresses that come and go, so every certificate has this name instead.
CERTIFICATE_NAME = "kvrelay-mesh"


@dataclass(frozen=True)
class Membership:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = field(default=None, repr=False)

    @classmethod
    def of(cls, settings: CommonSettings) -> Self:
        return cls(_token(settings), _tls(settings))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata that goes with every call to a node."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    @property
    def keys(self) -> AcceptedKeys:
        return AcceptedKeys(
            [self.token] if self.token else [], "The mesh token is missing or wrong."
        )

    def open_channel(self, address: str, *, bulk: bool = False) -> grpc.aio.Channel:
        return rpc.open_channel(address, self.tls, CERTIFICATE_NAME, bulk=bulk)


def check_listening(settings: NodeSettings, port: int) -> None:
    """Raises SetupError if the node may not or cannot listen, before that has cost a load."""
    guarded = Membership.of(settings) != Membership()
    if not (guarded or settings.insecure or sockets.is_loopback(settings.host)):
        raise SetupError(
            f"On {settings.host or 'every address'}, anyone who reaches this node could use it. "
            "Give it --mesh-token-file, KVRELAY_MESH_TOKEN or --mesh-tls-cert, or else --insecure."
        )
    with sockets.listen(settings.host, port):
        if settings.metrics_port:
            sockets.listen(settings.host, settings.metrics_port).close()


def _token(settings: CommonSettings) -> str | None:
    if (path := settings.mesh_token_file) is None:
        return settings.mesh_token
    if settings.mesh_token:
        raise SetupError("Give --mesh-token or --mesh-token-file, not both.")
    try:
        return parse_secret(read_file(path).decode("utf-8-sig", errors="replace"))
    except ValueError as error:
        raise SetupError(f"{path} does not hold a token: {error}.") from error


def _tls(settings: CommonSettings) -> Tls | None:
    files = settings.mesh_tls_cert, settings.mesh_tls_key, settings.mesh_tls_ca
    if files == (None, None, None):
        return None
    if not all(files):
        raise SetupError("Mutual TLS needs --mesh-tls-cert, --mesh-tls-key and --mesh-tls-ca.")
    return Tls.load(*map(str, files))
