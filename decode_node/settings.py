"""The flags of `kvrelay decode`."""

from dataclasses import dataclass
from typing import Literal

from engine.settings import EngineSettings
from kvrelay.internal.settings import NodeSettings, flag, parse_size


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(EngineSettings, NodeSettings):
    port: int = flag(7200, "gRPC port.", minimum=0, maximum=65535)
    device: Literal["auto", "cpu", "xpu", "cuda"] = flag(
        "auto", "Where to decode. This release runs on the CPU only."
    )
    max_num_seqs: int = flag(128, "Most sequences that a decode node runs at once.", minimum=1)
    max_num_batched_tokens: int = flag(
        192, "Most tokens in a decode node's step, those of prompts included.", parse=parse_size
    )
