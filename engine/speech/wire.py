"""Sound and the encoder's states, to and from the mesh's messages."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS, PIECE_SAMPLES
from kvrelay.internal.net.kv_wire import KV_DTYPES, checksum
from kvrelay.v1.prefill_pb2 import KV_DTYPE_FLOAT16, KV_DTYPE_FLOAT32
from kvrelay.v1.speech_pb2 import EncoderStates

_ELEMENTS: dict[int, np.dtype] = {
    KV_DTYPE_FLOAT32: np.dtype("<f4"),
    KV_DTYPE_FLOAT16: np.dtype("<f2"),
}


class DamagedStatesError(Exception):
    """They have changed on their way."""


def read_samples(data: bytes) -> Tensor:
    """Returns floats from -1 to 1. Raises ValueError, with a message for the caller."""
    if len(data) % 2 or not 0 < len(data) <= 2 * PIECE_SAMPLES:
        raise ValueError(f"Expected 1 to {PIECE_SAMPLES} samples, as int16.")
    return torch.from_numpy(np.frombuffer(data, "<i2") / np.float32(1 << 15))


def write_states(states: Tensor) -> EncoderStates:
    data = states.numpy().tobytes()
    return EncoderStates(data=data, dtype=KV_DTYPES[str(states.dtype)], checksum=checksum(data))


def read_states(message: EncoderStates, width: int) -> Tensor:
    """Returns [position, width]. Raises DamagedStatesError, or ValueError as above."""
    data = message.data  # each read is a copy
    element = _ELEMENTS.get(message.dtype)
    if element is None or len(data) != PIECE_POSITIONS * width * element.itemsize:
        raise ValueError(f"Expected {PIECE_POSITIONS} states of {width}, as float32 or float16.")
    if checksum(data) != message.checksum:
        raise DamagedStatesError("The encoder's states fail their checksum.")
    return torch.tensor(np.frombuffer(data, element)).view(PIECE_POSITIONS, width)
