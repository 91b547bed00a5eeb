"""What a model that transcribes would take of this machine. It needs no weights."""

import dataclasses
from collections.abc import Iterator

from engine.backends.cpu.packing import packed_bytes
from engine.full_pass import TILE_ROWS
from engine.graph.plan import Plan
from engine.loading.kernel_sets import CpuKernels
from engine.loading.speech import open_whisper
from engine.models.config import ENCODE
from engine.speed import flops
from engine.weights.formats.precision import Precision
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.units import format_size
from launcher.doctor.first_token import linear_flops_a_second
from launcher.doctor.report import Row
from launcher.doctor.settings import DoctorSettings


def describe_whisper(settings: DoctorSettings, kernels: CpuKernels) -> Iterator[Row]:
    model = open_whisper(dataclasses.replace(settings, load_format="dummy"), settings.max_num_seqs)
    languages = f"{len(model.spec.languages)} languages" if model.spec.languages else "English"
    yield Row("Model", f"{settings.model}, which transcribes {languages}")
    yield Row("Nodes", "Prefill nodes encode and decode nodes write the text, both on the CPU")
    piece = f"{format_size(model.slot_shape.bytes)} for each piece of 30 s"
    yield Row("Its KV", f"{piece}, and {format_size(model.kv_bytes)} for a node's {model.slots}")

    encoder = model.programs[ENCODE]
    work = flops(encoder, Plan(encoder)).seconds(0, PIECE_POSITIONS)
    for quantization in (None, "int8"):
        precision = Precision(model.whole.precision.dtype, quantization).on_cpu()
        matrices = model.whole.program.matrices
        weights = sum(packed_bytes(each, precision.format_of(each)) for each in matrices)
        fits = weights + model.activation_bytes + model.kv_bytes <= free_memory_bytes()
        seconds = work / linear_flops_a_second(kernels, precision, TILE_ROWS, encoder.output.width)
        speed = f"The encoder takes about {float(f'{seconds:.2g}'):g} s for a piece"
        yield Row(
            f"--quantization {quantization}" if quantization else f"As {precision.dtype}",
            f"Weights {format_size(weights)}. {speed if fits else 'They do not fit'}",
            "" if fits else "warning",
        )
