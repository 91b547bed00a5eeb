"""The states of recurrent layers, as float32 [slot, float]. A slot has every layer's."""

import torch
from torch import Tensor

from engine.graph.batch import Batch, Entry
from engine.graph.cache_layout import ZERO_STATE, CacheLayout, StateSlots
from engine.kv.spec import CacheSpec


def reserve_states(spec: CacheSpec, slots: int) -> Tensor | None:
    """Reserves host memory for ZERO_STATE and `slots` more. None if there are to be none."""
    if not (spec.state_bytes and slots):
        return None
    memory = spec.reserve((1 + slots) * spec.state_bytes, huge_pages=True)
    return memory.bytes.view(torch.float32).view(1 + slots, -1)


def trial_batch(layout: CacheLayout, entry: Entry, device: torch.device | None = None) -> Batch:
    """Makes a batch for timing or trying a model. Any state starts from zeros, and is dropped."""
    if not layout.states:
        return Batch([entry])
    slots = StateSlots(ZERO_STATE, {entry.first + len(entry.tokens): 1})
    states = torch.zeros(2, layout.state_floats, device=device)
    return Batch([entry._replace(state=slots)], states=states)
