"""From settings to a model that is ready to run."""

import logging

from engine.backends.ranks.link import Followers
from engine.graph.backend import Capacity
from engine.loading.loaded_model import LoadedModel
from engine.loading.targets.cpu import CpuTarget
from engine.loading.targets.gpu import GpuTarget
from engine.loading.targets.protocol import Target
from engine.loading.targets.ranks import RanksTarget
from engine.settings import DeviceSettings, EngineSettings
from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)


def load_model(settings: EngineSettings, followers: Followers | None = None) -> LoadedModel:
    """Loads a model on the CPU. With `followers`, this process is rank 0 of several."""
    return _load(RanksTarget(settings, followers) if followers else CpuTarget(settings))


def load_gpu_model(settings: DeviceSettings, capacity: Capacity) -> LoadedModel:
    """Loads a model on a GPU, and leaves room there for one workspace of `capacity`."""
    return _load(GpuTarget(settings, capacity))


def _load(target: Target) -> LoadedModel:
    target.model.log_widened(keeps_blocks=isinstance(target, CpuTarget))
    target.check_fit()
    backend = target.load_weights()
    speed = target.calibrate(backend)
    tower = None
    refusal = target.model.picture_refusal
    try:
        if isinstance(target, CpuTarget):
            tower = target.load_tower(backend, speed)
    except SetupError as error:
        refusal = str(error)
    if refusal:
        log.warning("This node takes no pictures. %s", refusal)
    cache = target.plan_cache()
    if cache.budget.why_shrunk:
        log.warning("%s", cache.budget.why_shrunk)
    target.host.pool.rest()  # lends its cores until the first request
    return LoadedModel(
        config=target.model.config,
        backend=backend,
        host=target.host,
        cache_spec=cache.spec,
        budget=cache.budget,
        speed=speed,
        fingerprint=target.model.fingerprint,
        precision=target.model.precision,
        gpu=cache.gpu,
        adapters=target.model.adapters,
        tower=tower,
        picture_refusal=refusal,
    )
