"""Settings are frozen dataclasses. The launcher makes a flag and a variable of each field."""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from kvrelay.internal.units import parse_seconds, parse_size

T = TypeVar("T")


@dataclass(frozen=True)
class Flag:
    """How a field shows on the command line."""

    help: str
    minimum: int | None = None
    maximum: int | None = None
    # Reads the typed text, or raises ValueError. It must take back str() of its own result.
    parse: Callable[[str], Any] | None = None
    positional: bool = False
    spelling: str = ""  # such as --model, if it has one beside the field's name
    paths: bool = False  # its values may have commas, which otherwise separate them
    hidden: bool = False  # set by `serve` for its children
    secret: bool = False  # never printed, and never on a child's command line


def flag(default: T, help: str, **details: Any) -> T:
    """Declares a field that is a flag. `details` are the other fields of Flag."""
    shown = Flag(help, **details)
    return dataclasses.field(default=default, repr=not shown.secret, metadata={"flag": shown})


def argument(help: str) -> Any:
    """Declares a field that is a required positional argument."""
    return dataclasses.field(metadata={"flag": Flag(help, positional=True)})


def parse_overrides(text: str) -> str:
    """Reads changes to a config, such as --hf-overrides, into one canonical spelling."""
    try:
        overrides = json.loads(text)
        canonical = json.dumps(overrides, sort_keys=True, allow_nan=False)
    except (ValueError, RecursionError):
        overrides = None
    if not isinstance(overrides, dict):
        raise ValueError("""expected a JSON object, such as '{"max_position_embeddings": 65536}'""")
    return canonical


def parse_lora_module(text: str) -> str:
    """Reads NAME=PATH, or vLLM's JSON with `name` and `path`, and returns it as NAME=PATH."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        try:
            fields = json.loads(text)
            name, path = fields["name"], fields["path"]
        except (ValueError, KeyError, RecursionError):
            name = ""
    if not all(isinstance(each, str) and each.strip() for each in (name, path)) or "=" in name:
        raise ValueError("expected NAME=PATH, such as sql=./sql-lora")
    return f"{name.strip()}={path}"


def parse_secret(text: str) -> str:
    """Reads a key or a token, which must fit in a header."""
    text = text.strip()
    if not re.fullmatch(r"[!-~]{1,1024}", text):
        raise ValueError("expected 1 to 1024 visible ASCII characters, with no space")
    return text


_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?")


def parse_address(text: str) -> str:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 1 <= int(match[2] or 0) <= 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:7200 or [::1]:7200")
    return match[0]


def parse_host_or_address(text: str) -> str:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 1 <= int(match[2] or 1) <= 65535 or match[1] in ("0.0.0.0", "[::]"):
        raise ValueError("expected a HOST or HOST:PORT that others can reach, such as 10.0.0.5")
    return match[0]


def parse_url(text: str) -> str:
    """Reads a URL. HOST:PORT alone means plain HTTP."""
    scheme, _, rest = text.strip().rpartition("://")
    address, slash, path = rest.partition("/")
    match = _ADDRESS.fullmatch(address)
    if not match or int(match[2] or 0) > 65535 or not re.fullmatch(r"[!-~]*", path):
        raise ValueError("expected a URL, such as http://localhost:8000")
    return f"{scheme or 'http'}://{address}{slash}{path}"


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """What every role takes."""

    model: str = argument("A Hugging Face id, a folder, a GGUF file, or REPO:QUANT.")
    host: str = flag("127.0.0.1", "Address to listen on.")
    revision: str | None = flag(None, "Branch, tag or commit of a Hugging Face model.")
    hf_overrides: str | None = flag(
        None,
        "Changes to config.json, as JSON, such as RoPE scaling or max_position_embeddings.",
        parse=parse_overrides,
    )
    task: Literal["auto", "generate", "embed", "score", "transcribe"] = flag(
        "auto", "What the model is used for. auto goes by its files."
    )
    language_model_only: bool = flag(
        False, "Serve a vision-language model's text alone, and load no vision tower."
    )
    mm_processor_kwargs: str | None = flag(
        None,
        "Changes to how pictures are preprocessed, as JSON, such as max_pixels.",
        parse=parse_overrides,
    )
    lora_modules: tuple[str, ...] = flag(
        (),
        "LoRA adapters as NAME=PATH, each served as a model name. PATH is a folder or an id.",
        parse=parse_lora_module,
        paths=True,
    )
    load_format: Literal["auto", "dummy"] = flag(
        "auto", "dummy makes random weights from config.json, for benchmarks only."
    )
    max_model_len: int | None = flag(
        None,
        "Longest prompt plus output, in tokens. Default: the model's limit, shrunk to fit memory.",
        parse=parse_size,
    )
    drain_timeout: float = flag(
        30.0, "Seconds that open requests get to finish after SIGTERM.", parse=parse_seconds
    )
    mesh_token: str | None = flag(
        None,
        "The secret that routers and nodes share. Prefer its variable, or a file.",
        parse=parse_secret,
        secret=True,
    )
    mesh_token_file: str | None = flag(None, "A file that holds the mesh token.")
    mesh_tls_cert: str | None = flag(
        None, "This process's certificate, for mutual TLS in the mesh."
    )
    mesh_tls_key: str | None = flag(None, "That certificate's private key.")
    mesh_tls_ca: str | None = flag(None, "The authority that signs the mesh's certificates.")
    log_level: Literal["debug", "info", "warning"] = flag(
        "info", "At info a router logs each request. At debug, nodes do too."
    )
    log_format: Literal["text", "json"] = flag("text", "json writes one object a line.")
    otlp_traces_endpoint: str | None = flag(
        None, "Where to send OpenTelemetry traces, such as http://collector:4317.", parse=parse_url
    )
    model_root: str | None = flag(None, "MODEL as the user gave it.", hidden=True)
    supervised: bool = flag(False, "Stdin is a socket to `serve`.", hidden=True)

    @property
    def model_source(self) -> str:
        """MODEL with its revision, by which nodes and routers name it to each other."""
        model = self.model_root or self.model
        return f"{model}@{self.revision}" if self.revision else model


@dataclass(frozen=True, kw_only=True)
class NodeSettings(CommonSettings):
    """How a prefill or decode node takes part in the mesh."""

    advertise_address: str | None = flag(
        None,
        "HOST or HOST:PORT at which other nodes reach this one. Default: where the router does.",
        parse=parse_host_or_address,
    )
    metrics_port: int | None = flag(
        None, "An HTTP port for /metrics, /health and /live.", minimum=1, maximum=65535
    )
    insecure: bool = flag(False, "Listen beyond loopback with neither a mesh token nor TLS.")
    enable_prefix_caching: bool = flag(True, "Keep the KV of past requests for later ones.")
    kv_store_dir: str | None = flag(
        None, "A folder in which KV outlives eviction and restarts. Nodes may share one."
    )
    kv_store_bytes: int = flag(
        64 << 30, "Size cap of --kv-store-dir. The least recently used go first.", parse=parse_size
    )
    kv_wire_dtype: Literal["auto", "int8"] = flag(
        "auto", "int8 halves the KV on the wire, and rounds it. Either end can ask for it."
    )
    max_waiting_requests: int = flag(1024, "Most requests that wait on a node.", minimum=1)
