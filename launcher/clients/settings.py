"""The flags of `kvrelay status`, `chat`, `warm` and `bench`."""

import math
from dataclasses import dataclass
from typing import Literal

from kvrelay.internal.settings import flag, parse_secret, parse_url
from kvrelay.internal.units import parse_positive_seconds, parse_size


def parse_rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not rate > 0:
        raise ValueError("expected a positive number, or inf for all at once")
    return rate


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    url: str = flag(
        "http://127.0.0.1:8000",
        "The server, with or without /v1.",
        parse=parse_url,
        positional=True,
    )
    # A list, so that it can be the server's own variable.
    api_key: tuple[str, ...] = flag((), "The server's key.", parse=parse_secret, secret=True)
    ssl_ca_certs: str | None = flag(None, "A PEM file of the authorities to trust.")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    watch: bool = flag(False, "Keep the table up to date, until Ctrl-C.")


@dataclass(frozen=True, kw_only=True)
class GeneratingSettings(ClientSettings):
    served_model_name: str | None = flag(None, "The model to ask. Default: the server's first.")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(GeneratingSettings):
    file: str | None = flag(None, "A text file to ask about.")
    system: str | None = flag(None, "A system message.")
    temperature: float | None = flag(None, "Default: the server's.", minimum=0)
    max_tokens: int | None = flag(None, "Longest answer. Default: the server's.", parse=parse_size)


@dataclass(frozen=True, kw_only=True)
class WarmSettings(GeneratingSettings):
    file: tuple[str, ...] = flag(
        (), "Text files to compute, each as a prompt of its own.", paths=True
    )
    system: str | None = flag(None, "The system message that questions on them will have.")


@dataclass(frozen=True, kw_only=True)
class BenchSettings(GeneratingSettings):
    load: Literal["chat", "rag", "mixed"] = flag(
        "mixed", "Short prompts, questions on long documents, or four of those to one of these."
    )
    request_rate: float = flag(0.5, "Requests a second, at random times.", parse=parse_rate)
    num_prompts: int = flag(40, "Requests in all.", minimum=1)
    document_tokens: int = flag(2000, "About how long a document is.", parse=parse_size)
    max_tokens: int = flag(100, "How long an answer is.", parse=parse_size)
    ignore_eos: bool = flag(True, "Ask for answers of full length. OpenAI itself refuses this.")
    ttft_slo: float = flag(5.0, "Target for the first token.", parse=parse_positive_seconds)
    gap_slo: float = flag(
        0.1, "Target for a request's mean gap between tokens.", parse=parse_positive_seconds
    )
    seed: int | None = flag(None, "Repeats a run's prompts, which may then be cached.")
    output: str | None = flag(None, "Writes OUTPUT.json and OUTPUT.png. Default: bench-DATE-TIME.")
