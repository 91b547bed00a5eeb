"""Intel's extension for PyTorch: its prepacked linear and paged attention, among reference ops."""

import importlib
import itertools
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from engine.backends.reference.interpreter import Interpreter
from engine.backends.reference.ops import ForwardContext, attention
from engine.graph.program import Matrix, Program
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import Source
from kvrelay.internal.errors import SetupError

IPEX = "ipex"
_PACKAGE = "intel_extension_for_pytorch"
# A slot of the static cache is cut into pages of this many positions, which divides its length.
_SLOT_PAGE = 256


def check_installed(precision: Precision) -> None:
    """Refuses what IPEX cannot run. Its import, beside another torch, would crash."""
    try:
        installed = metadata.version(_PACKAGE)
    except metadata.PackageNotFoundError:
        installed = "none"
    if not (installed.startswith("2.8.") and torch.__version__.startswith("2.8.")):
        raise SetupError(
            "--kernels ipex needs intel-extension-for-pytorch 2.8 beside torch 2.8, and found "
            f"{installed} beside torch {torch.__version__}. Run `make install-ipex`, or "
            "`pip install '.[ipex]'` from a checkout, in an environment of its own."
        )
    if precision.quantization or precision.dtype == "float16":
        raise SetupError("--kernels ipex takes --dtype bfloat16 or float32, and no --quantization.")


class IpexBackend(Interpreter):
    name = IPEX

    def __init__(self, program: Program, source: Source, precision: Precision) -> None:
        if program.cache.states:
            raise SetupError("--kernels ipex does not run models with recurrent layers.")
        check_installed(precision)
        self._paged = importlib.import_module(_PACKAGE).llm.modules.PagedAttention
        self._dtype = DTYPES[precision.dtype]
        super().__init__(program, source, precision)
        for instruction, arguments in zip(program.instructions, self.arguments, strict=True):
            if instruction.op == "linear":
                weight = arguments["weight"]
                arguments["weight"] = torch.ops.ipex_prepack.linear_prepack(weight, None, None)

    def hold(self, source: Source, matrix: Matrix, format: WeightFormat) -> Tensor:
        weight: Tensor = super().hold(source, matrix, format)
        # Experts stay with the reference op, in float32.
        dense = any(matrix in each.args.values() for each in self.program.instructions)
        return weight.to(self._dtype) if dense else weight

    def op(self, name: str) -> Any:
        return {"linear": self._linear, "attention": self._attention}.get(name) or super().op(name)

    def _linear(
        self,
        context: ForwardContext,
        x: Tensor,
        weight: Any,
        bias: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor:
        x = x.to(self._dtype).contiguous()
        packed = weight.get_weight()
        handle = weight.get_data_handle()
        out: Tensor = torch.ops.torch_ipex.ipex_linear(x, packed, None, handle, None).float()
        for term in (bias, residual):
            out = out if term is None else out.add_(term)
        return out

    def _attention(
        self,
        context: ForwardContext,
        queries: Tensor,
        layer: int,
        scale: float,
        window: int = 0,
        **options: Any,
    ) -> Tensor:
        if options:  # IPEX has none of them
            return attention(context, queries, layer, scale, window, **options)
        keys, values, tables = _pages(context, layer)
        heads = queries.unflatten(1, (-1, keys.shape[-1])).to(self._dtype).contiguous()
        out = torch.empty_like(heads)
        starts = [0]
        lengths = []
        for rows, positions, _ in context.sequences():
            starts.append(rows.stop)
            lengths.append(int(positions[-1]) + 1)
        if len(lengths) == len(heads):
            kv_head = torch.arange(heads.shape[1]) // (heads.shape[1] // keys.shape[1])
            self._paged.single_query_cached_kv_attention(
                *(out, heads, keys, values, kv_head.int(), scale, tables, _ints(lengths)),
                *(keys.shape[2], max(lengths), None, window or -1),
            )
        else:
            ends = _ints([0, *itertools.accumulate(lengths)])
            most_rows = max(b - a for a, b in itertools.pairwise(starts))
            self._paged.flash_attn_varlen_func(
                *(out, heads, keys, values, _ints(starts), ends, most_rows, max(lengths), scale),
                *(True, tables, None, window - 1, 0 if window else -1),
            )
        return out.flatten(1)


def _pages(context: ForwardContext, layer: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the keys and values as [page, head, position, dim], and each sequence's table."""
    pages = context.units(layer)
    tables = torch.stack([table for _, _, table in context.sequences(layer)])
    if pages.shape[3] > _SLOT_PAGE:  # the static cache, of which a pass has one slot
        pages = pages[int(tables)].unflatten(2, (-1, _SLOT_PAGE)).movedim(2, 0)
        tables = torch.arange(len(pages))[None]
    return pages[:, :, 0], pages[:, :, 1], tables.int()


def _ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
