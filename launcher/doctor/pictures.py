"""What pictures would take of a prefill node on this machine. It needs no weights."""

from collections.abc import Iterator

from engine.backends.cpu.packing import packed_bytes
from engine.full_pass import TILE_ROWS
from engine.graph.plan import Plan
from engine.loading.kernel_sets import CpuKernels
from engine.loading.opened_model import OpenedModel
from engine.loading.opened_tower import OpenedTower
from engine.speed import flops
from engine.weights.sources.source import RandomWeights
from kvrelay.internal.errors import SetupError
from kvrelay.internal.units import format_seconds, format_size
from launcher.doctor.first_token import linear_flops_a_second
from launcher.doctor.report import Row
from launcher.doctor.settings import DoctorSettings

_PHOTO = (1600, 1200)
_SAMPLE_WIDTH = 1024


def describe_pictures(
    settings: DoctorSettings, model: OpenedModel, kernels: CpuKernels
) -> Iterator[Row]:
    """Yields nothing for a model of text alone."""
    try:
        tower = OpenedTower.of(settings, model.checkpoint, RandomWeights(), model.precision)
    except SetupError as error:
        yield Row("Not served", str(error), "warning")
        return
    if tower is None:
        return
    precision = tower.precision.on_cpu()
    weights = sum(packed_bytes(each, precision.format_of(each)) for each in tower.joined.matrices)
    yield Row("Vision tower", f"Weights {format_size(weights)}, on prefill nodes alone")

    layout = tower.preprocessing.processor.layout(*_PHOTO)
    work = sum(tower.tile_flops.seconds(0, patches) for patches in layout.tiles)
    work += flops(model.program, Plan(model.program)).seconds(0, layout.features)
    seconds = work / linear_flops_a_second(kernels, precision, TILE_ROWS, _SAMPLE_WIDTH)
    taken = f"{layout.features:,} tokens, and about {format_seconds(seconds)} on all the cores"
    yield Row("A photo", f"At {_PHOTO[0]} x {_PHOTO[1]}, {taken}")
