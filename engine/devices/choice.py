"""Settles --device. It imports no torch: a child process tries the cards, if there are any."""

import json
import logging
import subprocess
import sys
from collections.abc import Callable
from typing import Literal, NamedTuple

from engine.devices.cards import Card, GpuKind, find_cards
from engine.settings import GPU_KERNELS, DeviceSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host import awake

log = logging.getLogger(__name__)

# The variable that says which cards a process sees.
VISIBLE_CARDS = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
_PROBE_SECONDS = 180


class Probe(NamedTuple):
    problem: str | None = None
    cards: int = 0
    # Of a matrix product, on one card and on the CPU. Zero unless they were asked for.
    gpu_flops: float = 0.0
    cpu_flops: float = 0.0


class Choice(NamedTuple):
    device: Literal["cpu"] | GpuKind
    probe: Probe = Probe()


def probe_apart(kind: GpuKind, cpu_threads: int = 0) -> Probe:
    """Tries a kind of GPU in a child. With `cpu_threads`, it also times it against the CPU."""
    command = [sys.executable, "-P", "-m", "engine.devices.probe", kind, str(cpu_threads)]
    try:
        child = awake.run_process(command, _PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return Probe(f"it gave no answer in {_PROBE_SECONDS} s. Check its driver.")
    if child.returncode:
        last_words = child.stderr.strip().rpartition("\n")[2]
        return Probe(f"trying it ended with status {child.returncode}. {last_words}".strip())
    return Probe(*json.loads(child.stdout))


def choose_device(
    settings: DeviceSettings,
    probe: Callable[[GpuKind], Probe] = probe_apart,
    cards: Callable[[], list[Card]] = find_cards,
) -> Choice:
    """Returns the device to decode on. Raises SetupError if a GPU is needed and none will do."""
    choice = _choose(settings, probe, cards)
    if choice.device == "cpu" and settings.kv_cache_dtype == "fp8":
        problem = "--kv-cache-dtype fp8 needs a GPU, and decoding would be on the CPU."
        if settings.kernels not in GPU_KERNELS:
            raise SetupError(f"{problem} There, use --kv-cache-dtype int8.")
        log.warning("%s It is ignored, as --kernels %s is.", problem, settings.kernels)
    if choice.device != "cpu" and settings.has_int8_kv:
        raise SetupError(
            f"--kv-cache-dtype int8 needs the CPU, and decoding would be on {choice.device}. "
            "Use --kv-cache-dtype fp8, or --device cpu."
        )
    return choice


def _choose(
    settings: DeviceSettings, probe: Callable[[GpuKind], Probe], cards: Callable[[], list[Card]]
) -> Choice:
    if settings.device == "cpu":
        return Choice("cpu")
    if settings.device != "auto":
        found = probe(settings.device)
        if found.problem:
            raise unusable(settings.device, found.problem)
        return Choice(settings.device, found)
    if settings.kernels not in ("auto", *GPU_KERNELS):
        return Choice("cpu")  # its kernels were asked for by name

    # An integrated GPU has the CPU's memory bandwidth, so it decodes no faster.
    by_kind = {card.kind: card for card in cards() if not card.integrated}
    for kind, card in sorted(by_kind.items()):
        found = probe(kind)
        if not found.problem:
            return Choice(kind, found)
        log.warning("The %s is not used: %s --device cpu silences this.", card, found.problem)
    return Choice("cpu")


def unusable(kind: GpuKind, problem: str | None) -> SetupError:
    return SetupError(f"Cannot use --device {kind}: {problem}")
