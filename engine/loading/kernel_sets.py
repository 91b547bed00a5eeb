"""The sets of kernels that a node chooses between: a CPU build, or Triton or torch on a GPU."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.packed_model import PackedModel
from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.device import Device
from engine.graph.backend import Backend
from engine.graph.program import Program
from engine.weights.formats.precision import Precision
from engine.weights.sources.source import RandomWeights

# Of a row's norm, by the type of products. A wrong kernel is off by about 1.
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}
# The CPU's quantised kernels also round their inputs to int8, which costs a row up to 4%.
_INT8_INPUTS_TOLERANCE = 0.05


class KernelSet(Protocol):
    """Runs small programs, to check the kernels or to time them."""

    # Lengths of prompt that, with a step of one row, reach every path of linear and attention.
    prompt_rows: ClassVar[tuple[int, ...]]

    @property
    def name(self) -> str:
        """What --kernels calls it."""

    @property
    def memory(self) -> torch.device:
        """Where its KV cache must lie."""

    def tolerance(self, precision: Precision) -> float:
        """Returns how far a row may be from the reference's, as a share of its norm."""

    def load(self, program: Program, precision: Precision) -> Backend:
        """Builds a back end with random weights."""


@dataclass(frozen=True)
class CpuKernels:
    name: str
    pool: _native.Pool
    memory = torch.device("cpu")
    prompt_rows: ClassVar[tuple[int, ...]] = (131, 13, 5)

    def tolerance(self, precision: Precision) -> float:
        return _INT8_INPUTS_TOLERANCE if precision.quantization else TOLERANCES[precision.dtype]

    def load(self, program: Program, precision: Precision) -> Backend:
        weights = PackedModel(program, RandomWeights(), precision)
        weights.load_private()
        return NativeBackend(program, weights, self.name, self.pool)


@dataclass(frozen=True)
class GpuKernels:
    name: str
    device: Device
    prompt_rows: ClassVar[tuple[int, ...]] = (19,)

    @property
    def memory(self) -> torch.device:
        return self.device.torch

    def tolerance(self, precision: Precision) -> float:
        return TOLERANCES[precision.dtype]

    def load(self, program: Program, precision: Precision) -> Backend:
        return GpuBackend(program, RandomWeights(), precision, self.device, kernels=self.name)
