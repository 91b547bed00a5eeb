"""What a node checks of its card before it loads, and what it does if a check fails."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from engine.backends.gpu.paged_kv import FP8
from engine.graph.cache_layout import CacheLayout
from engine.graph.ops import HeadShape
from engine.kv.spec import CacheSpec
from engine.loading import self_check
from engine.loading.kernel_sets import GpuKernels
from engine.loading.opened_model import OpenedModel
from engine.loading.self_check import Check, check_kernels
from engine.loading.targets import gpu as gpu_target
from engine.models import record_model
from engine.settings import DeviceSettings
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import Precision
from engine.weights.sources.source import RandomWeights
from kvrelay.internal.errors import SetupError
from tests.support.gpu_stand_in.device import StandIn
from tests.support.models.checkpoints import TINY


class SavedInInt4(RandomWeights):
    def open(self, name, shape, index=None):
        return replace(
            super().open(name, shape, index), format=WeightFormat.INT4 if "mlp" in name else None
        )


@pytest.fixture
def choose(monkeypatch):
    """On a card whose int4 products are wrong, by the kernels named in `wrong`."""

    def choose(source, kernels="auto", wrong=("triton",)):
        def check_kernels(kernels, precision, heads, kv_dtype, product, ops, options):
            assert product == (first.outputs, first.inputs)
            yield Check(
                "linear", float(precision.quantization == "int4" and kernels.name in wrong), 0.1
            )

        monkeypatch.setattr(self_check, "check_kernels", check_kernels)
        _, program = record_model(TINY | {"model_type": "llama"})
        first = program.matrices[1]
        model = SimpleNamespace(program=program, source=source, precision=Precision("bfloat16"))
        settings, card = (
            DeviceSettings(model="", kernels=kernels),
            SimpleNamespace(kind="xpu", name="Arc"),
        )
        return gpu_target._choose_kernels(
            settings, card, model, CacheSpec(CacheLayout.full(1), 1, 16, FP8)
        )

    return choose


def test_a_wrong_kernel_that_the_checkpoint_needs_is_avoided_aloud(choose, caplog):
    assert choose(RandomWeights()) == "triton"
    assert choose(SavedInInt4()) == "torch"
    assert "linear: it disagrees with the reference" in caplog.text


def test_triton_that_was_asked_for_never_falls_back(choose):
    with pytest.raises(SetupError, match="Cannot use --kernels triton"):
        choose(SavedInInt4(), "triton")


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_card_whose_fallback_is_wrong_too_is_refused(choose, kernels):
    with pytest.raises(SetupError, match="PyTorch's ops are wrong on the Arc"):
        choose(SavedInInt4(), kernels, wrong=("triton", "torch"))


def test_a_product_that_fails_only_when_large_is_caught():
    class Battlemage(StandIn):
        def matmul(self, out, x, weight):
            super().matmul(out, x, weight)
            if min(weight.shape) >= 512:
                out.fill_(torch.nan)

    kernels = GpuKernels("torch", Battlemage())
    checks = check_kernels(kernels, Precision("bfloat16"), HeadShape(16), product=(512, 512))
    assert [check.name for check in checks if not check.passed] == ["large linear"]


@pytest.mark.parametrize(
    ("family", "asked", "chosen"),
    [
        ("llama", "auto", "float16"),
        ("gemma3_text", "auto", "float32"),
        ("llama", "float32", "float32"),
        ("llama", "bfloat16", None),
    ],
)
def test_a_card_without_bfloat16_gets_a_type_that_it_has(tmp_path, family, asked, chosen):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": family}))
    model = OpenedModel.of(DeviceSettings(model=str(tmp_path), load_format="dummy", dtype=asked))
    t4 = SimpleNamespace(name="Tesla T4", has_bfloat16=False)
    if chosen:
        assert gpu_target.in_a_type_of(t4, model, asked).precision.dtype == chosen
    else:
        with pytest.raises(SetupError, match=r"T4 has no bfloat16 products. Use --dtype float16"):
            gpu_target.in_a_type_of(t4, model, asked)
