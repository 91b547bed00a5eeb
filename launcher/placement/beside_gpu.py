"""What `serve` starts when a GPU decodes."""

import dataclasses
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from engine.devices.choice import VISIBLE_CARDS, Probe, choose_device, probe_apart
from engine.settings import GPU_KERNELS
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from launcher.placement.nodes import place_node
from launcher.placement.topology import Topology
from launcher.settings import ServeSettings

log = logging.getLogger(__name__)

# The router charges a second of local prefill twice over to each stream that it holds up. So with
# four live streams, it would send prompts to a prefill node that is up to 7 times slower.
_LEAST_USEFUL_SPEED = 1 / 7


def settle_device(
    settings: ServeSettings, topology: Topology, probe: Callable[..., Probe] = probe_apart
) -> tuple[ServeSettings, Probe]:
    """Resolves --device auto, and returns what the probe of the card found."""
    undecided = settings.prefill_nodes is None and settings.disaggregate == "auto"
    cores = len(place_node(topology, settings.cpus).cpus)
    threads = max(cores - 1, 1) if undecided else 0
    device, found = choose_device(settings, partial(probe, cpu_threads=threads))
    if device != "cpu":
        _check_shares(settings, found)
    return dataclasses.replace(settings, device=device), found


def _check_shares(settings: ServeSettings, probe: Probe) -> None:
    """Refuses nodes that would overfill a card. They would find out only after minutes."""
    sharers = -(-(settings.decode_nodes or 1) // probe.cards)
    share = settings.gpu_memory_utilization
    if sharers * share > 1 and not settings.kv_cache_memory_bytes:
        raise SetupError(
            f"{sharers} decode nodes would each take {share:g} of one card's memory. "
            f"Use --decode-nodes {probe.cards}, or lower --gpu-memory-utilization."
        )


def count_prefill_nodes(settings: ServeSettings, probe: Probe) -> ServeSettings:
    """Turns prefill nodes off where they would not help. `settings.model` is a folder by now."""
    prefill_nodes = settings.prefill_nodes
    if prefill_nodes is None and settings.disaggregate != "always" and not _has_tower(settings):
        paths = Checkpoint(Path(settings.model)).weight_paths()
        weights = sum(path.stat().st_size for path in paths if path.exists())
        if reason := _against_prefill(settings, probe, weights, free_memory_bytes()):
            log.info("No prefill node, since %s. --prefill-nodes 1 starts one.", reason)
            prefill_nodes = 0
        else:
            log.info("Prefill on the CPU is predicted to help: it has %s.", _speeds(probe))
    return dataclasses.replace(settings, prefill_nodes=prefill_nodes)


def _has_tower(settings: ServeSettings) -> bool:
    """Whether the model takes pictures, which only a prefill node encodes."""
    checkpoint = Checkpoint(Path(settings.model), settings.hf_overrides)
    # Not at the top, since it brings numpy and Pillow into every command.
    from kvrelay.internal.pictures.preprocessing import read_preprocessing

    try:
        return read_preprocessing(checkpoint, settings) is not None
    except SetupError:
        return False


def _against_prefill(settings: ServeSettings, probe: Probe, weights: int, free: int) -> str | None:
    if settings.disaggregate == "never":
        return "--disaggregate is never"
    if probe.cpu_flops < _LEAST_USEFUL_SPEED * probe.gpu_flops:
        return f"the CPU has only {_speeds(probe)}"
    if 2 * weights > free:
        return "the weights would take over half of the free memory"
    return None


def _speeds(probe: Probe) -> str:
    return f"{probe.cpu_flops / 1e12:.1f} TFLOPS to the GPU's {probe.gpu_flops / 1e12:.1f}"


def kernels_of(role: str, settings: ServeSettings) -> str:
    """Returns a role's --kernels. A GPU's go only to GPU nodes, and a CPU's only to CPU nodes."""
    if settings.device == "cpu":
        return settings.kernels  # a node warns of a GPU's, and uses the CPU's
    on_gpu = role == "decode"
    return settings.kernels if on_gpu == (settings.kernels in GPU_KERNELS) else "auto"


def card_of(node: int, device: str, probe: Probe) -> dict[str, str]:
    """Returns the variables with which a decode node sees only its own card."""
    if probe.cards < 2:
        return {}
    variable = VISIBLE_CARDS[device]
    visible = os.environ[variable].split(",") if variable in os.environ else range(probe.cards)
    return {variable: str(visible[node % probe.cards]).strip()}
