"""The flags of `kvrelay router`."""

import json
import logging
import re
from dataclasses import dataclass
from typing import Literal

from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.tls import Tls
from kvrelay.internal.settings import (
    CommonSettings,
    flag,
    parse_address,
    parse_host_or_address,
    parse_secret,
)
from kvrelay.internal.units import parse_positive_seconds, parse_seconds, parse_size

logger = logging.getLogger(__name__)

# The flags of a process, as against those of each of its models.
SHARED_BY_MODELS = frozenset(
    """host port grpc_port api_key ssl_certfile ssl_keyfile allowed_origins max_body_bytes
    max_picture_bytes max_upload_bytes
    max_concurrent_requests node_metrics supervised drain_timeout mesh_token mesh_token_file
    mesh_tls_cert mesh_tls_key mesh_tls_ca log_level log_format otlp_traces_endpoint
    max_memory_bytes""".split()  # noqa: SIM905
)

_MOST_PICTURE_BYTES = 256 << 20  # they go to a node in one message

Disaggregate = Literal["auto", "always", "never"]
Policy = Literal["ttft", "round-robin", "least-requests"]


def parse_origin(text: str) -> str:
    """Reads an origin. It may be an item of a JSON list, which is how vLLM's flag is spelt."""
    origin = r"\*|[a-z][a-z0-9+.-]*://(?:\[[0-9a-f:]+\]|[\w.-]+)(?::[0-9]+)?"
    match = re.fullmatch(rf"""\[?["']?({origin})/?["']?\]?""", text.strip())
    if not match:
        raise ValueError("expected * or an origin, such as https://chat.example.com")
    return match[1]


def parse_media_domain(text: str) -> str:
    try:
        return parse_host_or_address(text).lower()
    except ValueError:
        raise ValueError("expected an exact HOST or HOST:PORT, such as img.example.com") from None


def parse_picture_bytes(text: str) -> int:
    if (size := parse_size(text)) > _MOST_PICTURE_BYTES:
        raise ValueError("expected at most 256MiB")
    return size


def parse_json(text: str) -> str:
    try:
        if isinstance(json.loads(text), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise ValueError("""expected a JSON object, such as '{"name": 1}'""")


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
    max_prefill_chain: int = flag(
        16, "Most prefill nodes on one prompt. 1 turns chains off.", minimum=1
    )
    ttft_slo: float | None = flag(
        None,
        "Refuse a request whose first token is predicted to take longer, such as 2s or 500ms.",
        parse=parse_positive_seconds,
    )
    resume_timeout: float = flag(
        30.0, "Seconds that requests wait for a lost decode node to return.", parse=parse_seconds
    )
    api_key: tuple[str, ...] = flag(
        (), "A key that clients must present. Repeats.", parse=parse_secret, secret=True
    )
    ssl_certfile: str | None = flag(None, "Certificate for TLS on the HTTP and gRPC ports.")
    ssl_keyfile: str | None = flag(None, "That certificate's private key.")
    allowed_origins: tuple[str, ...] = flag(
        (), "An origin whose web pages may call the API (CORS), or *. Repeats.", parse=parse_origin
    )
    max_body_bytes: int = flag(16 << 20, "Largest request.", parse=parse_size)
    max_picture_bytes: int = flag(
        48 << 20,
        "Most bytes of pictures in a request. A body may be larger by these, if a model takes any.",
        parse=parse_picture_bytes,
    )
    allowed_media_domains: tuple[str, ...] = flag(
        (),
        "A HOST or HOST:PORT that pictures may be fetched from. Repeats. Default: only data: URLs.",
        parse=parse_media_domain,
    )
    max_upload_bytes: int = flag(1 << 30, "Largest upload of a recording.", parse=parse_size)
    max_audio_duration: float = flag(
        36_000.0, "Longest recording, in seconds or such as 90m.", parse=parse_positive_seconds
    )
    max_concurrent_requests: int = flag(4096, "Most requests that a router has open.", minimum=1)
    node_metrics: bool = flag(False, "Put the nodes' metrics in /metrics, too.")
    served_model_name: tuple[str, ...] = flag(
        (), "The model's name in the API. Repeats, and replies have the first. Default: MODEL."
    )
    chat_template: str | None = flag(None, "A Jinja file to use as the chat template.")
    default_chat_template_kwargs: str = flag(
        "{}", "Variables for the chat template, as JSON. A request's own win.", parse=parse_json
    )
    trust_special_tokens: bool = flag(
        False, "Let a special token that is spelt out in a user's or a tool's text be that token."
    )
    auto_truncate: bool = flag(
        False, "Cut the end off an input that is too long to embed or to rerank, and not refuse it."
    )
    tool_call_parser: str | None = flag(
        None, "How the model writes tool calls, such as hermes. Default: as its template shows."
    )
    reasoning_parser: str | None = flag(
        None, "How the model marks its reasoning, or none. Default: as its template shows."
    )
    generation_config: str = flag(
        "auto", "Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder."
    )
    override_generation_config: str = flag(
        "{}", "Sampling defaults that replace those, as JSON.", parse=parse_json
    )

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model_root or self.model,)

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(each.partition("=")[0] for each in self.lora_modules)

    @property
    def all_names(self) -> tuple[str, ...]:
        """The model's own names, and then its adapters'."""
        return (*self.model_names, *self.adapter_names)

    @property
    def model_name(self) -> str:
        return self.model_names[0]

    def public_tls(self) -> Tls | None:
        if self.ssl_certfile is None and self.ssl_keyfile is None:
            return None
        if not (self.ssl_certfile and self.ssl_keyfile):
            raise SetupError("TLS needs both --ssl-certfile and --ssl-keyfile.")
        return Tls.load(self.ssl_certfile, self.ssl_keyfile)


def check_reloadable(running: RouterSettings, new: RouterSettings) -> None:
    """Warns of changes that a reload cannot make. Raises SetupError if it would drop every key."""
    if running.api_key and not new.api_key:
        raise SetupError("No API key is left, so anyone would be let in. To allow that, restart.")
    for name in sorted(SHARED_BY_MODELS - {"api_key"}):
        if getattr(running, name, None) != getattr(new, name, None):
            logger.warning("The change to %s needs a restart", name.replace("_", "-"))
