"""A decode step's share of the card's memory bandwidth, and what int4 gains.

A step is timed on the clock, from making its batch to having its tokens. It must read every matrix
but the embeddings, and the KV. Bandwidth is the better of a large copy's and a large sum's.
"""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

from benchmarks.gpu.setup import Row, Setup
from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.device import Device
from engine.backends.gpu.paged_kv import DeviceKv
from engine.backends.gpu.weights import weight_bytes
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.program import Program
from engine.kv.spec import CacheSpec
from engine.models import record_model
from engine.weights.formats.precision import Precision
from engine.weights.formats.stored import Floats, Stored
from engine.weights.sources.source import RandomWeights
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from tests.support.gpu_stand_in.device import device_of

_CONTEXT = 2048
_TARGET_SHARES = {1: 0.6, 32: 0.5}  # by batch, in bfloat16
_TARGET_INT4_GAIN = 1.5


class MadeOnCard(RandomWeights):
    """The CPU would take minutes to draw and to quantise so many."""

    def __init__(self, device: Device) -> None:
        self._device = device.torch

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        bound, inputs = (3 / shape[1]) ** 0.5, shape[1]
        return Floats(
            lambda rows: torch.empty(len(rows), inputs, device=self._device).uniform_(-bound, bound)
        )


def measure(setup: Setup) -> Iterator[Row]:
    device = device_of(setup.device)
    _, program = record_model(setup.config("8b"))
    bandwidth = _bandwidth(device, 1 << 20 if setup.is_trial else 1 << 31)
    yield {"what": "bandwidth", "card": device.name, "gb_per_s": bandwidth / 1e9}

    alone = {}
    for quantization in (None, "int4", "int8"):
        name = quantization or "bfloat16"
        for batch, graphs, seconds, read in _steps(setup, device, program, quantization):
            share = read / seconds / bandwidth
            row: Row = {"what": f"{name}, batch {batch}, {'graphs' if graphs else 'eager'}"}
            row |= {"step_ms": 1e3 * seconds, "read_gb": read / 1e9, "share": share}
            if graphs == device.graphs_by_default:
                if batch == 1:
                    alone[name] = seconds
                if not quantization and (target := _TARGET_SHARES.get(batch)):
                    row |= {"target": target, "met": setup.judge(share >= target)}
            yield row
    if "bfloat16" in alone:
        gain, target = alone["bfloat16"] / alone["int4"], _TARGET_INT4_GAIN
        met = setup.judge(gain >= target)
        yield {"what": "int4 over bfloat16, batch 1", "gain": gain, "target": target, "met": met}


def _steps(
    setup: Setup, device: Device, program: Program, quantization: str | None
) -> Iterator[tuple[int, bool, float, int]]:
    """The batch, whether with graphs, its seconds, and the bytes read. Skips what does not fit."""
    precision, source = Precision("bfloat16", quantization), MadeOnCard(device)
    context, batches = (40, (1,)) if setup.is_trial else (_CONTEXT, (1, 8, 32))
    shape = CacheSpec.of(program, torch.bfloat16).without_windows()
    weights = weight_bytes(program, precision, source)
    room = device.memory()[0] - weights - (0 if setup.is_trial else 1 << 30)
    fitting = [batch for batch in batches if batch * context * shape.full_token_bytes < room]
    if len(fitting) < len(batches):
        print(f"In {quantization or 'bfloat16'}, the card holds only batches of {fitting}.")
    if not fitting:
        return
    backend = GpuBackend(program, source, precision, device)
    # The embeddings are as large as the output layer, whose format they share.
    table = program.matrices[0]
    weights -= table.outputs * table.inputs * (9 if quantization else 16) // 8
    pages = -(-context // BLOCK_TOKENS)
    kv = DeviceKv(shape, fitting[-1] * pages, device).tensor.normal_()
    tables = torch.randperm(len(kv)).view(-1, pages).tolist()

    for backend.graphs in dict.fromkeys((device.graphs_by_default, False)):
        workspace = backend.workspace(Capacity(32, 32, 32, 32))
        for batch in fitting:
            entries = [
                Entry([n], context - 1, tables[n], SamplingParams(1.0, seed=n))
                for n in range(batch)
            ]

            def step() -> None:
                run_whole(backend, workspace, Batch(entries), kv)  # noqa: B023 (called at once)

            seconds = statistics.median(_times(step, 1 if setup.is_trial else 100))
            if not workspace.view(program.output)[:batch].isfinite().all():
                raise RuntimeError("the logits are not finite")
            yield batch, backend.graphs, seconds, weights + batch * context * shape.full_token_bytes
            if setup.profile and backend.graphs == device.graphs_by_default:
                _print_costliest(step)


def _print_costliest(step: Callable[[], None]) -> None:
    with torch.profiler.profile() as profile:
        step()
    kernels = [each for each in profile.key_averages() if not each.self_cpu_time_total]
    for each in sorted(kernels, key=lambda each: -each.self_device_time_total)[:14]:
        print(f"{each.self_device_time_total:9.0f} us {each.count:4} x {each.key[:60]}")


def _bandwidth(device: Device, size: int) -> float:
    source = torch.randn(size // 4, device=device.torch)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], object]) -> float:
        def ten() -> None:
            for _ in range(10):
                work()
            device.synchronize()

        return min(_times(ten, 5)) / 10

    return max(2 * size / seconds(lambda: target.copy_(source)), size / seconds(source.sum))


def _times(work: Callable[[], None], count: int) -> list[float]:
    work()  # compiles and captures
    times = []
    for _ in range(count):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times
