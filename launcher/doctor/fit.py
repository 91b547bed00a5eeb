"""What of a model fits in memory, by the nodes' own rules. It needs no weights."""

import dataclasses
from collections.abc import Callable, Iterator

from decode_node.step.model_runner import capacity_for
from engine.backends.cpu.packing import packed_bytes
from engine.backends.gpu.backend import workspace_bytes
from engine.loading.gpu_budget import GpuMemory, plan_gpu_budget
from engine.loading.kv_budget import KvBudget, plan_budget
from engine.loading.opened_model import OpenedModel
from engine.loading.targets.gpu import pool_spec
from engine.weights.formats.precision import Precision
from kvrelay.internal.errors import SetupError
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.units import format_size
from launcher.doctor.formats import estimated_formats, saved_format
from launcher.doctor.report import Row
from launcher.doctor.settings import DoctorSettings
from launcher.placement.nodes import MeshPlacement


def fit_on_cpu(
    settings: DoctorSettings, model: OpenedModel, context: int, mesh: MeshPlacement, free: int
) -> Iterator[Row]:
    shared = dataclasses.replace(settings, local_nodes=mesh.cpu_nodes)
    limit = model.config.max_positions
    spec = model.wire_spec.without_windows()  # as on a prefill node, which needs the most
    return _rows(
        model,
        context,
        lambda weights: plan_budget(shared, limit, spec, weights * mesh.pools, free),
    )


def fit_on_gpu(
    settings: DoctorSettings, model: OpenedModel, context: int, memory: GpuMemory
) -> Iterator[Row]:
    limit = model.config.max_positions
    spec = pool_spec(settings, model.cache_spec)
    capacity = capacity_for(settings.max_num_seqs, settings.step_tokens)
    beside = workspace_bytes(model.program, capacity)
    return _rows(
        model,
        context,
        lambda weights: plan_gpu_budget(settings, limit, spec, weights + beside, memory),
        on_gpu=True,
    )


def _rows(
    model: OpenedModel, context: int, plan: Callable[[int], KvBudget], *, on_gpu: bool = False
) -> Iterator[Row]:
    dtype = model.precision.dtype
    saved = "GGUF" if model.checkpoint.gguf else saved_format(model)
    for quantization in (None, "int8", "int4"):
        precision = Precision(dtype, quantization, rotated=not on_gpu)
        weights = sum(packed_bytes(*each) for each in estimated_formats(model, precision).items())
        try:
            tokens = plan(weights).tokens
        except SetupError:
            tokens = 0
        # A sequence needs room for its answer too.
        prompts = tokens // BLOCK_TOKENS // (context // BLOCK_TOKENS + 1)
        room = f"KV for {tokens:,} tokens: {prompts or 'no'} such prompt{'s' * (prompts != 1)}"
        spec = model.cache_spec
        if spec.layout.windows.share or model.has_int8_kv:
            pages = tokens * model.wire_spec.full_token_bytes // spec.page_bytes
            decoded = pages // spec.layout.most_pages(context + 1, chunk=1)
            room += f", or {decoded} on a decode node"
            prompts = prompts or (decoded if on_gpu else 0)
        label = f"--quantization {quantization}" if quantization else f"As saved, {saved or dtype}"
        warn = not prompts and quantization == model.precision.quantization
        text = f"Weights {format_size(weights)}. {room if tokens else 'They do not fit'}"
        yield Row(label, text, "warning" if warn else "")
