"""KV caches for tests that care only for their size."""

import torch

from engine.graph.cache_layout import CacheLayout
from engine.kv.spec import CacheSpec


def spec_of_size(token_bytes):
    return CacheSpec(CacheLayout.full(1), heads=1, dim=token_bytes // 4, dtype=torch.bfloat16)
