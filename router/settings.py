"""The flags of `kvrelay router`."""

from dataclasses import dataclass
from typing import Literal

from kvrelay.internal.settings import CommonSettings, flag, parse_address, parse_seconds

Disaggregate = Literal["auto", "always", "never"]
Policy = Literal["ttft", "round-robin", "least-requests"]


@dataclass(frozen=True, kw_only=True)
class RouterSettings(CommonSettings):
    port: int = flag(8000, "HTTP port.", minimum=0, maximum=65535)
    grpc_port: int = flag(8001, "Port of the public gRPC service.", minimum=0, maximum=65535)
    prefill: tuple[str, ...] = flag(
        (), "HOST:PORT of prefill nodes: all behind that name. Repeats.", parse=parse_address
    )
    decode: tuple[str, ...] = flag(
        (), "HOST:PORT of decode nodes: all behind that name. Repeats.", parse=parse_address
    )
    disaggregate: Disaggregate = flag(
        "auto", "When to use a prefill node. auto leaves short prompts to the decode node."
    )
    policy: Policy = flag("ttft", "How to pick nodes. ttft goes by predicted time to first token.")
    max_stall_ms: int = flag(
        100, "Most that prompts on a decode node may add to its streams' token gaps.", minimum=1
    )
    ttft_slo: float | None = flag(
        None,
        "Refuse a request whose first token is predicted to take longer, such as 2s or 500ms.",
        parse=parse_seconds,
    )
    served_model_name: str | None = flag(None, "The model's name in the API. Default: MODEL.")
    model_root: str | None = flag(None, "MODEL as the user gave it.", hidden=True)
    chat_template: str | None = flag(None, "A Jinja file to use as the chat template.")
