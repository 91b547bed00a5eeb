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


def parse_encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise ValueError("expected an encoding, such as cp1251, shift-jis or gb18030") from None
    return text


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
    # Not named `model`, whose variable is the server's MODEL, and may be a folder.
    served_model_name: str | None = flag(
        None, "The model to ask. Default: the server's first.", spelling="--model"
    )


@dataclass(frozen=True, kw_only=True)
class DocumentSettings(GeneratingSettings):
    """What decides how a prompt begins, and so must be the same for `warm` and `chat`."""

    file: tuple[str, ...] = flag(
        (), "Text files, PDFs, pictures, or folders of them. Repeats.", paths=True
    )
    encoding: str | None = flag(
        None, "Of text that is not Unicode, such as cp1251 or shift-jis.", parse=parse_encoding
    )
    system: str | None = flag(None, "A system message.")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(DocumentSettings):
    question: str | None = flag(None, "Ask this, and end. The word --question may be left out.")
    temperature: float | None = flag(None, "Default: the server's.", minimum=0)
    max_tokens: int | None = flag(None, "Longest answer. Default: the server's.", parse=parse_size)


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
