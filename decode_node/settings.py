"""The flags of `kvrelay decode`."""

from dataclasses import dataclass

from decode_node.speculation.config import parse_speculative_config
from engine.settings import DeviceSettings
from kvrelay.internal.settings import NodeSettings, flag
from kvrelay.internal.units import parse_size


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(DeviceSettings, NodeSettings):
    port: int = flag(7200, "gRPC port.", minimum=0, maximum=65535)
    speculative_config: str | None = flag(
        None,
        """Speculative decoding, as JSON: '{"model": "DRAFT"}' or '{"method": "ngram"}'.""",
        parse=parse_speculative_config,
    )
    max_num_seqs: int = flag(128, "Most sequences that a decode node runs at once.", minimum=1)
    max_num_batched_tokens: int | None = flag(
        None,
        "Most tokens in a decode node's step, those of prompts included. "
        "Default: 192, or 2048 on a GPU.",
        parse=parse_size,
    )

    @property
    def step_tokens(self) -> int:
        return self.max_num_batched_tokens or (2048 if self.device in ("cuda", "xpu") else 192)

    @property
    def paged_chunk_tokens(self) -> int:
        return self.step_tokens
