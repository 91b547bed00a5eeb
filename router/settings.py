"""The flags of `kvrelay router`."""

import re
from dataclasses import dataclass
from typing import Literal

from kvrelay.internal.settings import CommonSettings, flag

Disaggregate = Literal["auto", "always", "never"]

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})")


def parse_address(text: str) -> str:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 1 <= int(match[2]) <= 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:7200 or [::1]:7200")
    return match[0]


@dataclass(frozen=True, kw_only=True)
class RouterSettings(CommonSettings):
    port: int = flag(8000, "HTTP port.", minimum=0, maximum=65535)
    grpc_port: int = flag(8001, "Port of the public gRPC service.", minimum=0, maximum=65535)
    prefill: tuple[str, ...] = flag(
        (), "HOST:PORT of a prefill node. Repeat it for each.", parse=parse_address
    )
    decode: tuple[str, ...] = flag(
        (), "HOST:PORT of a decode node. Repeat it for each.", parse=parse_address
    )
    disaggregate: Disaggregate = flag(
        "auto", "When to use a prefill node. auto leaves short prompts to the decode node."
    )
    served_model_name: str | None = flag(None, "The model's name in the API. Default: MODEL.")
    model_root: str | None = flag(None, "MODEL as the user gave it.", hidden=True)
    chat_template: str | None = flag(None, "A Jinja file to use as the chat template.")
