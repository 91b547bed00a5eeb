"""A pytest plugin that swaps in the native library named by KVRELAY_TEST_LIBRARY."""

import importlib.util
import os
import sys

import torch

import engine.memory

spec = importlib.util.spec_from_file_location(
    "engine.backends.cpu._native", os.environ["KVRELAY_TEST_LIBRARY"]
)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])


class HeapReservation:
    """AddressSanitizer knows the bounds of heap memory only."""

    def __init__(self, size, *, huge_pages):
        self.bytes = torch.empty(size, dtype=torch.uint8)


engine.memory.Reservation = HeapReservation
