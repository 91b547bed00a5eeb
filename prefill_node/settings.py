"""The flags of `kvrelay prefill`."""

from dataclasses import dataclass

from engine.settings import EngineSettings
from kvrelay.internal.settings import NodeSettings, flag


@dataclass(frozen=True, kw_only=True)
class PrefillSettings(EngineSettings, NodeSettings):
    port: int = flag(7100, "gRPC port.", minimum=0, maximum=65535)

    @property
    def wants_tower(self) -> bool:
        return True
