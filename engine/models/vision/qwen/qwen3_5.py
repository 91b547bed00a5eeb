"""Qwen3.5's tower, which is Qwen3-VL's without DeepStack."""

from typing import Any

from engine.models.vision.qwen.mrope import Mrope
from engine.models.vision.qwen.qwen3_vl import Qwen3VlTower


def read(raw: dict[str, Any]) -> Qwen3VlTower:
    mrope = Mrope.read(raw, [11, 11, 10], interleaved=True)
    return Qwen3VlTower.of(raw, taps=(), mrope=mrope)
