"""What a node's user can choose about its engine. Importing this does not load torch."""

from dataclasses import dataclass
from typing import Literal

from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.settings import CommonSettings, flag
from kvrelay.internal.units import parse_size

Quantization = Literal[
    "int8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fp8"
]
GPU_KERNELS = ("triton", "torch")


def parse_share(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise ValueError("expected a share above 0 and at most 1, such as 0.9")
    return share


@dataclass(frozen=True, kw_only=True)
class EngineSettings(CommonSettings):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "Type of the weights, the KV caches and the wire. auto is the model's 16-bit type."
    )
    quantization: Quantization | None = flag(
        None,
        "int8 or int4 quantises the weights at load. A quantised checkpoint needs no flag: "
        "the other values, which are vLLM's, only check its kind.",
    )
    kv_cache_memory_bytes: int | None = flag(
        None,
        "Size of each node's KV cache. Default: half of the free memory, shared by local nodes.",
        parse=parse_size,
    )
    cpus: CpuList | None = flag(
        None,
        "CPUs to compute on, such as 0-3. Default: one per physical core.",
        parse=CpuList.parse,
    )
    tensor_parallel_size: int = flag(
        1, "Processes that each CPU node splits the model over, one per NUMA node.", minimum=1
    )
    kernels: str = flag(
        "auto", "Force kernels: a build such as avx2, reference or ipex. On a GPU, triton or torch."
    )
    cache_dir: str | None = flag(None, "Where packed weights are kept. Default: ~/.cache/kvrelay.")
    cache_max_bytes: int = flag(
        64 << 30, "Size cap of --cache-dir. The least recently used go first.", parse=parse_size
    )
    claims_dir: str | None = flag(
        None, "A folder through which the nodes of one host divide its cores and memory."
    )

    local_nodes: int = flag(1, "Nodes that share this host's memory.", minimum=1, hidden=True)
    free_memory_bytes: int | None = flag(
        None, "What was free before any local node began, for one that restarts.", hidden=True
    )
    weight_copies: int = flag(1, "NUMA nodes that hold the weights.", minimum=1, hidden=True)
    draft_memory_bytes: int = flag(0, "Memory to leave for a draft model.", hidden=True)
    borrow_cpus: CpuList | None = flag(
        None, "Other nodes' CPUs, used while they idle.", parse=CpuList.parse, hidden=True
    )
    core_marks: str | None = flag(
        None, "File through which local nodes lend each other cores.", hidden=True
    )
    pin_threads: bool = flag(True, "Tie each compute thread to one CPU.", hidden=True)

    @property
    def paged_chunk_tokens(self) -> int | None:
        """The most tokens in a step on paged KV. None for a node whose cache keeps everything."""
        return None

    @property
    def has_int8_kv(self) -> bool:
        """Whether the node's KV cache is int8. A prefill node's never is."""
        return False

    @property
    def wants_tower(self) -> bool:
        """Whether the node is to load its model's vision tower. A decode node never is."""
        return False


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(EngineSettings):
    """For an engine that may run on a GPU."""

    device: Literal["auto", "cpu", "xpu", "cuda"] = flag(
        "auto", "Where to decode. auto takes a discrete GPU if torch can use one."
    )
    gpu_memory_utilization: float = flag(
        0.9,
        "Share of a GPU's memory for the weights, the activations and the KV cache.",
        parse=parse_share,
    )
    enforce_eager: bool | None = flag(
        None, "Capture no GPU graphs. Default: graphs on CUDA, and none on XPU."
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = flag(
        "auto", "Rounds a decode node's KV, so twice as much fits: int8 on the CPU, fp8 on a GPU."
    )
    kv_staging_bytes: int | None = flag(
        None,
        "Pinned host memory in which KV waits for a GPU. Default: two of the longest prompts.",
        parse=parse_size,
    )

    @property
    def has_int8_kv(self) -> bool:
        return self.kv_cache_dtype == "int8"
