"""The ops on the paged cache."""

import math

import torch
import triton.language as tl
from torch import Tensor

from engine.backends.gpu.context import LaunchContext
from engine.backends.gpu.inputs import TILE_TOKENS
from engine.backends.gpu.kernels import attention as attention_kernels
from engine.backends.gpu.launches.grids import over_columns, power_of_2, strided

_MOST_SPLITS = 32
_TRITON_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def store_kv(context: LaunchContext, keys: Tensor, values: Tensor, layer: int) -> None:
    column = layer // context.kv.shape[1]
    pages = context.pages(layer)
    places = (context.inputs["positions"], context.inputs["pages"][column:])
    operands = (*strided(pages, keys, values), *places, keys.shape[1])
    largest = torch.finfo(context.kv.dtype).max
    sizes = (context.table_columns, *pages.shape[-2:])
    over_columns(context, attention_kernels.store_kv, keys, *operands, largest, *sizes)


def attention(
    context: LaunchContext, out: Tensor, queries: Tensor, layer: int, scale: float, window: int
) -> None:
    column = layer // context.kv.shape[1]
    pages = context.pages(layer)
    _, kv_heads, _, page, dim = pages.shape
    rows = len(out)
    heads = out.shape[1] // dim
    block_dim = max(power_of_2(dim), 16)
    group = heads // kv_heads
    inputs = context.inputs
    # Enough programs to keep every core's loads in flight. Prompts have fewer for their rows.
    wanted = context.device.cores * (32 if context.shape.has_prompts else 8)
    splits = min(power_of_2(-(-wanted // (rows * kv_heads))), _MOST_SPLITS)
    shares = [context.empty(rows, heads, splits, width) for width in (dim, 1, 1)]
    fitting = 16384 // (block_dim * context.dtype.itemsize)  # vectors in 16 KiB

    def attend(tiles: Tensor, count: int, tokens: int, together: int) -> None:
        context.device.launch(
            attention_kernels.attend,
            (count, kv_heads * -(-group // together), splits),
            *shares,
            *strided(queries, pages),
            tiles,
            inputs["tables"][column:],
            scale * math.log2(math.e),
            *(window, kv_heads, group, page, dim, _TRITON_TYPES[context.dtype], tokens, together),
            COLUMNS=context.table_columns,
            BLOCK_KEYS=min(max(fitting, 16), 64 if tokens == 1 else 32),
            BLOCK_DIM=block_dim,
            num_stages=2,
        )

    attend(inputs["single_tiles"], min(rows, inputs.capacity.sequences), 1, 16)
    if context.shape.has_prompts:
        together = min(power_of_2(group), max(fitting // TILE_TOKENS, 1), 4)
        attend(inputs["prompt_tiles"], inputs.most_prompt_tiles(rows), TILE_TOKENS, together)
    operands = (*strided(out), *shares, inputs["positions"], splits, dim, block_dim)
    context.device.launch(attention_kernels.merge, (rows, heads), *operands)
