"""Why torch cannot use a kind of GPU, and what to install."""

import os
import warnings
from pathlib import Path

import torch

from engine.devices.cards import Card, GpuKind, find_cards
from engine.devices.choice import VISIBLE_CARDS

_KERNEL_DRIVERS = {"cuda": ("nvidia",), "xpu": ("xe", "i915")}
_GET_KERNEL_DRIVER = {
    "cuda": "Install NVIDIA's driver, until nvidia-smi lists the card.",
    "xpu": "Install a kernel and firmware that know it: a B-series Arc needs Linux 6.12 or later.",
}
GET_ARC_PACKAGES = (
    "On Ubuntu, add Intel's archive ppa:kobuk-team/intel-graphics, and install "
    "intel-ocloc intel-opencl-icd libze-dev libze-intel-gpu1 libze1."
)
_PASS_INTO_CONTAINER = {
    "cuda": "A container needs the NVIDIA Container Toolkit and `--gpus all`.",
    "xpu": "A container needs /dev/dri, /dev/dri/by-path and the host's render group.",
}


def why_unusable(kind: GpuKind, root: Path = Path("/")) -> str | None:
    """Runs a kernel on a kind of GPU. Returns what went wrong and its remedy, or None."""
    cards = [card for card in find_cards(root) if card.kind == kind]
    if not getattr(torch.version, kind, None):
        absent = "" if cards else f" {_no_card(kind)}"
        return f"torch {torch.__version__} is not built for it. {_get_torch(kind)}{absent}"
    failure = _try_a_kernel(kind)
    return failure and f"{failure} {_remedy(kind, cards, root)}"


def _try_a_kernel(kind: GpuKind) -> str | None:
    # torch gives its reason, such as a driver that is too old, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if torch.get_device_module(kind).is_available():
                torch.ones(8, device=kind).sum().item()
                return None
            reasons = [str(each.message) for each in caught] or ["it finds no device"]
        except RuntimeError as error:
            reasons = [str(error)]
    reason = reasons[0].strip().partition("\n")[0].rstrip(".")
    return f"torch {torch.__version__} cannot use it: {reason}."


def _remedy(kind: GpuKind, cards: list[Card], root: Path) -> str:
    if not cards:
        return _no_card(kind)
    if not any(card.driver in _KERNEL_DRIVERS[kind] for card in cards):
        driver = f"the driver {cards[0].driver}" if cards[0].driver else "no driver"
        return f"The {cards[0]} has {driver}. {_GET_KERNEL_DRIVER[kind]}"
    nodes = list(root.glob("dev/nvidiactl" if kind == "cuda" else "dev/dri/renderD*"))
    if not nodes:
        return f"Its device files are missing. {_PASS_INTO_CONTAINER[kind]}"
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        group = nodes[0].stat().st_gid
        return f"This user may not open /{nodes[0].relative_to(root)}. Join its group, {group}."
    if (visible := os.environ.get(VISIBLE_CARDS[kind])) is not None:
        return f"Check {VISIBLE_CARDS[kind]}, which is {visible!r}, and the driver's version."
    if kind == "cuda":
        return f"It needs an NVIDIA driver for CUDA {torch.version.cuda}, and a card that has it."
    return f"Install Intel's compute runtime. {GET_ARC_PACKAGES}"


def _no_card(kind: GpuKind) -> str:
    return f"This machine shows no {'NVIDIA' if kind == 'cuda' else 'Intel'} GPU."


def _get_torch(kind: GpuKind) -> str:
    index = " --index-url https://download.pytorch.org/whl/xpu" if kind == "xpu" else ""
    return (
        f"In a checkout, run `make install DEVICE={kind}`. Elsewhere, run "
        f"`pip uninstall torch triton triton-xpu`, then `pip install torch{index}`."
    )
