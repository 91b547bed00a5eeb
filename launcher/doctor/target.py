"""Somewhere to run a small program: a CPU build, or a GPU's kernels."""

from dataclasses import dataclass
from typing import Protocol

import torch

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.backends.cpu.packed_model import PackedModel, precision_on
from engine.backends.gpu.backend import GpuBackend
from engine.backends.gpu.device import Device
from engine.graph.backend import Backend
from engine.graph.program import Program
from engine.weights.formats.precision import Precision
from engine.weights.sources.source import RandomWeights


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
