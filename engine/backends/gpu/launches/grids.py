"""What the launches share."""

from typing import Any

from torch import Tensor

from engine.backends.gpu.context import LaunchContext

COLUMNS = 1024  # that a program of a rowwise kernel takes


def over_columns(context: LaunchContext, kernel: Any, like: Tensor, *args: Any) -> None:
    """Launches a program for each COLUMNS columns of each row of `like`."""
    context.device.launch(kernel, (len(like), -(-like.shape[1] // COLUMNS)), *args, COLUMNS)


def strided(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """Returns each tensor followed by its row stride, as kernels take them."""
    return [each for t in tensors for each in (t, 0 if t is None else t.stride(0))]


def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()
