"""The flags of `kvrelay serve`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from decode_node.settings import DecodeSettings
from kvrelay.internal.settings import CommonSettings, flag
from kvrelay.internal.units import parse_positive_seconds, parse_size
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings

S = TypeVar("S", bound=CommonSettings)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(RouterSettings, DecodeSettings, PrefillSettings):
    """Every role's settings. The router comes first, so `port` is the router's."""

    prefill_nodes: int | None = flag(
        None, "Prefill nodes to start, or 0. Default: one per NUMA node.", minimum=0
    )
    decode_nodes: int | None = flag(
        None, "Decode nodes to start. Default: one per NUMA node.", minimum=1
    )
    max_memory_bytes: int | None = flag(
        None,
        "Memory for all loaded models, with their KV caches. Those that do not fit take turns. "
        "Default: 90% of what is free.",
        parse=parse_size,
    )
    idle_unload: float | None = flag(
        None,
        "Unload a model that has idled so long, such as 10m. By default none is.",
        parse=parse_positive_seconds,
    )
    pinned: bool = flag(False, "Never unload the model. It belongs in an entry of `models:`.")

    @classmethod
    def decided_by_serve(cls) -> set[str]:
        """The fields that `serve` sets for its children, and so does not offer."""
        flags = {field.name: field.metadata["flag"] for field in dataclasses.fields(cls)}
        hidden = {name for name, it in flags.items() if it.hidden}
        mesh = {name for name in flags if name.startswith("mesh_")}
        apart = {"prefill", "decode", "advertise_address", "insecure", "claims_dir"}
        return apart | {"metrics_port", "node_metrics"} | mesh | hidden

    def for_role(self, role: type[S], **decided: Any) -> S:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(role)}
        return role(**given | decided)
