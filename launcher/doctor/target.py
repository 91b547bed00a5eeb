"""Somewhere to run a small program: a CPU build, or a GPU's kernels."""

from dataclasses import dataclass
from typing import Protocol

import torch

from engine.ops.backend import Backend
from engine.ops.cpu import _native
from engine.ops.cpu.backend import NativeBackend
from engine.ops.cpu.packed_model import PackedModel, precision_on
from engine.ops.gpu.backend import GpuBackend
from engine.ops.gpu.device import Device
from engine.ops.program import Program
from engine.weights.precision import Precision
from engine.weights.source import RandomWeights


class Target(Protocol):
    @property
    def memory(self) -> torch.device: ...

    def load(self, program: Program, precision: Precision) -> Backend:
        """With random weights."""


@dataclass(frozen=True)
class OnCpu:
    build: str
    pool: _native.Pool
    memory = torch.device("cpu")

    def load(self, program: Program, precision: Precision) -> Backend:
        weights = PackedModel(program, RandomWeights(), precision_on(self.build, precision))
        weights.load_private()
        return NativeBackend(program, weights, self.build, self.pool)


@dataclass(frozen=True)
class OnGpu:
    kernels: str
    device: Device

    @property
    def memory(self) -> torch.device:
        return self.device.torch

    def load(self, program: Program, precision: Precision) -> Backend:
        return GpuBackend(program, RandomWeights(), precision, self.device, kernels=self.kernels)
