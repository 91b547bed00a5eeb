"""kvrelay's public Python package: its clients, and the gRPC stubs in `kvrelay.v1`."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "AsyncClient",
    "ChatOptions",
    "Client",
    "EmbedOptions",
    "KvrelayError",
    "Message",
    "Options",
    "RerankOptions",
    "TranscribeOptions",
]
__version__ = "0.2.0"

# The clients are imported at their first use. They load grpc, and every import of
# `kvrelay.internal` runs this file, even in a process that makes no calls.
if TYPE_CHECKING:
    from kvrelay.client.asynchronous import AsyncClient
    from kvrelay.client.connection import KvrelayError
    from kvrelay.client.requests import ChatOptions, EmbedOptions, Message, Options, RerankOptions
    from kvrelay.client.synchronous import Client
    from kvrelay.client.transcripts import TranscribeOptions
else:
    _MODULES = {
        "AsyncClient": "asynchronous",
        "ChatOptions": "requests",
        "Client": "synchronous",
        "EmbedOptions": "requests",
        "KvrelayError": "connection",
        "Message": "requests",
        "Options": "requests",
        "RerankOptions": "requests",
        "TranscribeOptions": "transcripts",
    }
    _LAZY = (*_MODULES, "client", "v1")  # importing the clients binds those two sub-packages

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for public, module in _MODULES.items():
            globals()[public] = getattr(importlib.import_module(f"kvrelay.client.{module}"), public)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
