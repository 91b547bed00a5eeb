"""The three functions of torchvision that some of transformers' image processors need.

Bytes are resized by Pillow, as kvrelay and transformers' other processors do it. torchvision has
the same filters, and rounds in its own way.
"""

import sys
from contextlib import ExitStack, contextmanager
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

InterpolationMode = Image.Resampling


def resize(images, size, interpolation=InterpolationMode.BILINEAR, antialias=True):
    batch = images.reshape(-1, *images.shape[-3:])
    if images.is_floating_point():
        mode = interpolation.name.lower()
        resized = functional.interpolate(batch, size, mode=mode, antialias=antialias)
    else:
        assert antialias
        pictures = (Image.fromarray(each.permute(1, 2, 0).numpy()) for each in batch)
        arrays = [picture.resize((size[1], size[0]), interpolation) for picture in pictures]
        resized = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)
    return resized.reshape(*images.shape[:-2], *size)


def pad(images, padding, fill):
    left, top, right, bottom = map(int, padding)
    (value,) = set(fill)
    return functional.pad(images, (left, right, top, bottom), value=value)


def normalize(images, mean, std, inplace=False):
    mean, std = (torch.as_tensor(each, dtype=images.dtype).view(-1, 1, 1) for each in (mean, std))
    return (images - mean) / std


@contextmanager
def standing_in():
    """Lets those processors be imported and run."""
    from transformers import image_processing_backends as backends

    package = ModuleType("torchvision.transforms.v2")
    package.functional = sys.modules[__name__]
    modes = {mode: mode for mode in InterpolationMode}
    with ExitStack() as stack:
        sys.modules[package.__name__] = package
        stack.callback(sys.modules.pop, package.__name__)
        stack.enter_context(patch.object(backends, "tvF", package.functional, create=True))
        stack.enter_context(patch.object(backends, "pil_torch_interpolation_mapping", modes))
        yield
