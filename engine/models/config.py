"""What a family makes of config.json: its networks by name, and what holds for them all."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol, Self

from engine.graph.program import Program
from engine.models.decoder import Decoder

DECODE = "decode"  # the program that takes token ids, and samples the next token
ENCODE = "encode"  # the one that takes token ids, and gives a vector or a score for each sequence


class Network(Protocol):
    """A part of a model that runs as one program."""

    def record(self) -> Program: ...


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    networks: Mapping[str, Network]  # by the names of their programs
    max_positions: int  # the context limit, with what RoPE scaling adds
    saved_dtype: str | None
    overflows_float16: bool = False  # its activations can, and a GPU holds them in --dtype

    def record(self, name: str = DECODE) -> Program:
        """Records one of the model's programs."""
        return self.networks[name].record()

    @property
    def decoder(self) -> Decoder:
        decoder = self.networks[DECODE]
        assert isinstance(decoder, Decoder)
        return decoder

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    def with_decoder(self, decoder: Decoder) -> Self:
        return replace(self, networks={**self.networks, DECODE: decoder})
