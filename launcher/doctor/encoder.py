"""What a model that embeds or scores would take of this machine. It needs no weights."""

import dataclasses
from collections.abc import Iterator

from engine.backends.cpu.packing import packed_bytes
from engine.full_pass import TILE_ROWS
from engine.graph.plan import Plan
from engine.loading.encoder import activation_bytes, open_encoder
from engine.loading.kernel_sets import CpuKernels
from engine.speed import flops
from engine.weights.formats.precision import Precision
from kvrelay.internal.checkpoint.task import EncoderSpec
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.units import format_size
from launcher.doctor.first_token import linear_flops_a_second
from launcher.doctor.report import Row
from launcher.doctor.settings import DoctorSettings

_USUAL_TOKENS = 256
_WIDEST_SAMPLE = 1024


def describe_encoder(
    settings: DoctorSettings, spec: EncoderSpec, kernels: CpuKernels
) -> Iterator[Row]:
    model = open_encoder(dataclasses.replace(settings, load_format="dummy"), spec)
    program = model.program
    limit = model.config.max_positions
    job = f"embeds in {program.output.width} dimensions" if spec.task == "embed" else "scores"
    yield Row("Model", f"{settings.model}, which {job}, with a limit of {limit:,} tokens")
    yield Row("Nodes", "Prefill nodes alone, on the CPU. It keeps no KV")

    tokens = min(settings.context or _USUAL_TOKENS, limit)
    work = flops(program, Plan(program)).seconds(0, tokens)
    width = min(program.calls("embed")[0].args["table"].inputs, _WIDEST_SAMPLE)
    for quantization in (None, "int8"):
        precision = Precision(model.precision.dtype, quantization).on_cpu()
        weights = sum(packed_bytes(each, precision.format_of(each)) for each in program.matrices)
        fits = weights + activation_bytes(program, limit) <= free_memory_bytes()
        rate = tokens * linear_flops_a_second(kernels, precision, TILE_ROWS, width) / work
        speed = f"About {float(f'{rate:.2g}'):,.0f} tokens a second, in inputs of {tokens:,}"
        yield Row(
            f"--quantization {quantization}" if quantization else f"As {precision.dtype}",
            f"Weights {format_size(weights)}. {speed if fits else 'They do not fit'}",
            "" if fits else "warning",
        )
