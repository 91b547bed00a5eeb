"""The flags of `kvrelay doctor`."""

import dataclasses
from dataclasses import dataclass

from decode_node.settings import DecodeSettings
from kvrelay.internal.settings import flag
from kvrelay.internal.units import parse_size

_OFFERED = {
    *("model", "context", "revision", "hf_overrides", "dtype", "quantization", "cpus"),
    *("device", "kernels", "gpu_memory_utilization", "kv_cache_dtype", "speculative_config"),
    "mm_processor_kwargs",
}


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(DecodeSettings):
    model: str = flag("", "A Hugging Face id or a folder, to be sized.", positional=True)
    context: int | None = flag(
        None,
        "The length of prompt to plan for. Default: 4096, or the model's limit if that is less.",
        parse=parse_size,
    )

    @classmethod
    def not_offered(cls) -> set[str]:
        return {field.name for field in dataclasses.fields(cls)} - _OFFERED
