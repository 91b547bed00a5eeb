"""Picks the fastest kernels that work on this machine."""

import logging
from collections.abc import Callable, Iterable

from engine.settings import GPU_KERNELS
from kvrelay.internal.errors import SetupError

log = logging.getLogger(__name__)

REFERENCE = "reference"


def has_kernels(head_dim: int) -> bool:
    return head_dim % 16 == 0 and head_dim <= 512


def choose_kernels(
    wanted: str, builds: list[str], head_dims: Iterable[int], fault_of: Callable[[str], str | None]
) -> str:
    """Returns the first of `builds` that has no fault, or else the reference.

    `builds` are those that this CPU can run, fastest first. One that is forced must have no fault.
    """
    if wanted in GPU_KERNELS:
        log.warning("--kernels %s is for a GPU. This node has none, so it uses the CPU's.", wanted)
        wanted = "auto"
    if wanted not in ("auto", REFERENCE, *builds):
        usable = ", ".join(["auto", *builds, REFERENCE])
        raise SetupError(f"--kernels {wanted} cannot run here. These can: {usable}.")
    if wanted == REFERENCE:
        return REFERENCE

    if odd := [dim for dim in head_dims if not has_kernels(dim)]:
        reason = f"native kernels need a head size of 16 to 512 in steps of 16, not {odd[0]}"
    else:
        for name in builds if wanted == "auto" else [wanted]:
            fault = fault_of(name)
            if not fault:
                return name
            log.warning(
                "The %s kernels disagree with the reference, and are not used. %s", name, fault
            )
        reason = "no native kernels passed their check"
    if wanted != "auto":
        raise SetupError(f"Cannot use --kernels {wanted}: {reason}.")
    log.warning("Falling back to the slow PyTorch reference: %s.", reason)
    return REFERENCE
