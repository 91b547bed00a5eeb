"""A card, and all that differs between CUDA and XPU."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay.internal.errors import SetupError

# An A-series Arc's largest tensor is under 4 GiB, whatever is free.
_TRIED_TENSOR_BYTES = range(4 << 30, 0, -(128 << 20))
_DEFAULT_WARPS = 4  # Triton's
_MOST_WARPS = 16


class Event(Protocol):
    def query(self) -> bool:
        """Whether the work before it is done."""

    def synchronize(self) -> None: ...


class GraphPool(NamedTuple):
    """For graphs that never run at once, and are freed together."""

    memory: Any  # of their temporaries
    # torch keeps one cuBLAS workspace for a stream, and frees it with any graph captured there.
    stream: Any


def launch_options(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    """Launches are sized for NVIDIA's warps. Intel's have far fewer registers, and would spill."""
    if kind != "xpu":
        return options
    return options | {"num_warps": min(2 * options.get("num_warps", _DEFAULT_WARPS), _MOST_WARPS)}


class Device:
    """The first visible card of a kind."""

    def __init__(self, kind: str, api: Any = None) -> None:
        """`api` is the module that drives it, which by default is torch's for that kind."""
        self.kind = kind
        self.torch = torch.device(kind)
        self.graphs_by_default = kind != "xpu"  # where they have crashed in recent releases
        self.has_int4_matmul = kind == "xpu"
        self._api: Any = api or getattr(torch, kind)
        properties = self._api.get_device_properties(0)
        self.name: str = properties.name
        self.cores: int = (
            properties.gpu_subslice_count if kind == "xpu" else properties.multi_processor_count
        )
        self.has_bfloat16: bool = kind != "cuda" or properties.major >= 8
        self._side_stream = self._api.Stream()

    def memory(self) -> tuple[int, int]:
        """Returns free and total bytes. Some of Intel's drivers call it all free, or won't say."""
        held = self.held_bytes()
        try:
            free, total = self._api.mem_get_info()
        except RuntimeError:
            if self.kind != "xpu":
                raise
            free = total = self._api.get_device_properties(0).total_memory
        return min(free, total - held), total

    def held_bytes(self) -> int:
        """Returns the memory that this process's tensors take."""
        self._api.empty_cache()
        held: int = self._api.memory_reserved()
        return held

    def largest_tensor(self) -> int | None:
        """Finds the most bytes in one tensor, if there is a limit. An A-series Arc has one."""
        for size in _TRIED_TENSOR_BYTES if self.kind == "xpu" else ():
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(size, dtype=torch.uint8, device=self.torch)
                self._api.empty_cache()
                return None if size == _TRIED_TENSOR_BYTES[0] else size
        return None

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocates host memory that the card copies by itself. torch takes a power of two."""
        return torch.empty(count, dtype=dtype, pin_memory=True)

    def synchronize(self) -> None:
        """Waits for this thread's stream alone, and so not for an upload."""
        self._api.current_stream().synchronize()

    def aside(self, work: Callable[[], None]) -> Event:
        """Queues `work` on a stream that runs beside the steps."""
        with self._api.stream(self._side_stream):
            work()
        done: Event = self._side_stream.record_event()
        return done

    def is_busy_aside(self) -> bool:
        return not self._side_stream.query()

    def graph_pool(self) -> GraphPool:
        if self.kind == "xpu" and not hasattr(self._api, "XPUGraph"):
            raise SetupError(f"torch {torch.__version__} has no XPU graphs. Use --enforce-eager.")
        return GraphPool(self._api.graph_pool_handle(), self._api.Stream())

    def capture(self, work: Callable[[], None], pool: GraphPool) -> Callable[[], None]:
        """Records `work`, which has run before, without running it. The result replays it."""
        if self.kind == "xpu":
            graph = self._api.XPUGraph()
            options = {}
        else:
            graph = self._api.CUDAGraph()
            options = {"capture_error_mode": "thread_local"}
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the capture
        try:
            with self._api.graph(graph, pool=pool.memory, stream=pool.stream, **options):
                work()
        finally:
            if collecting:
                gc.enable()
        replay: Callable[[], None] = graph.replay
        return replay

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Queues a Triton kernel."""
        kernel[grid](*args, **launch_options(self.kind, options))

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        """Computes x @ weight.T by the vendor's library, into float32."""
        if x.dtype == torch.float32:
            torch.mm(x, weight.T, out=out)
        elif self.kind == "cuda":
            torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
        else:
            out.copy_(torch.mm(x, weight.T))

    def pack_int4(self, pairs: Tensor) -> Tensor:
        """Packs bytes of [outputs, inputs / 2], low nibble first, for `int4_matmul`."""
        packed: Tensor = torch.ops.aten._convert_weight_to_int4pack(pairs, 8)
        return packed

    def int4_matmul(
        self, out: Tensor, x: Tensor, codes: Tensor, group: int, scales: Tensor, zeros: Tensor
    ) -> None:
        """Multiplies by int4 codes, where `has_int4_matmul`. A weight is scale * (code - zero).

        `scales` has x's type and `zeros` is int8, and both are [groups, outputs].
        """
        operands = (x, codes, group, scales, zeros)
        out.copy_(torch.ops.aten._weight_int4pack_mm_with_scales_and_zeros(*operands))
