"""Finds the highest few of many logits."""

import torch
from torch import Tensor

_GROUP = 64


def fast_topk(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Equals `logits.topk(k)` of [row, vocabulary], and is several times faster on a CPU.

    The k highest logits lie in the k groups with the highest maxima, and maxima are vectorised.
    """
    rows, vocabulary = logits.shape
    groups = vocabulary // _GROUP
    if 4 * k > groups:
        return logits.topk(k)
    grouped = groups * _GROUP
    best = logits[:, :grouped].view(rows, groups, _GROUP).amax(2).topk(k).indices
    members = best[:, :, None] * _GROUP + torch.arange(_GROUP, device=logits.device)
    rest = torch.arange(grouped, vocabulary, device=logits.device).expand(rows, -1)
    candidates = torch.cat([members.flatten(1), rest], 1)
    values, places = logits.gather(1, candidates).topk(k)
    return values, candidates.gather(1, places)
