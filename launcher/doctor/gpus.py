"""The cards, their drivers, and what torch makes of them."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from engine.devices.cards import Card, GpuKind
from engine.devices.choice import Probe
from engine.devices.diagnosis import GET_ARC_PACKAGES
from kvrelay.internal.units import format_size
from launcher.doctor.report import Row


def describe_gpus(cards: list[Card], probes: dict[GpuKind, Probe]) -> Iterator[Row]:
    builds = [f"{kind} {v}" for kind in ("cuda", "xpu") if (v := getattr(torch.version, kind, ""))]
    yield Row("torch is built for", ", ".join(builds) or "the CPU only")
    for card in cards:
        version = Path(f"/sys/module/{card.driver}/version")
        number = f" {version.read_text().strip()}" if version.exists() else ""
        yield Row("Found", f"{card}, with the kernel driver {card.driver or 'missing'}{number}")
    if not cards:
        yield Row("Found", "no Intel or NVIDIA GPU")
    for kind, probe in probes.items():
        if probe.problem:
            yield Row(kind, probe.problem, "warning")
            continue
        for index in range(probe.cards):
            yield Row(f"{kind}:{index}", _describe_card(kind, index))
        yield from _triton_needs(kind)


def _describe_card(kind: GpuKind, index: int) -> str:
    """Describes a card, without its UUID, which would identify the machine."""
    facts = torch.get_device_module(kind).get_device_properties(index)
    detail = (
        f"compute capability {facts.major}.{facts.minor}"
        if kind == "cuda"
        else f"{facts.platform_name}, driver {facts.driver_version}"
    )
    return f"{facts.name}, {format_size(facts.total_memory)}, {detail}"


def _triton_needs(kind: GpuKind) -> Iterator[Row]:
    """Checks for what Triton needs to compile its launchers, which it does at their first use."""
    compilers = ("g++", "clang++", "icpx") if kind == "xpu" else ("gcc", "clang")
    chosen = os.environ.get("CXX" if kind == "xpu" else "CC")
    if not chosen and not any(map(shutil.which, compilers)):
        yield Row("Triton", f"It needs a compiler. Install {compilers[0]}.", "warning")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield Row("Triton", "It needs Python's headers. Install python3-dev.", "warning")
    level_zero = Path(os.environ.get("ZE_PATH", "/usr"), "include/level_zero/ze_api.h")
    if kind == "xpu" and not (level_zero.exists() and shutil.which("ocloc")):
        yield Row(
            "Triton", f"It needs Level Zero's headers and ocloc. {GET_ARC_PACKAGES}", "warning"
        )
