"""What `serve` and `doctor` make of a model that takes pictures."""

import pytest

from engine.devices.choice import Probe
from engine.loading.opened_model import OpenedModel
from launcher.doctor import pictures
from launcher.doctor.settings import DoctorSettings
from launcher.placement.beside_gpu import count_prefill_nodes
from launcher.settings import ServeSettings
from tests.pictures.harness import SMOLVLM


@pytest.mark.parametrize(("text_only", "count"), [(False, None), (True, 0)])
def test_a_prefill_node_stays_beside_a_far_faster_gpu(tiny_smolvlm, text_only, count):
    settings = ServeSettings(model=str(tiny_smolvlm), device="xpu", language_model_only=text_only)
    assert count_prefill_nodes(settings, Probe(None, 1, 100e12, 1e12)).prefill_nodes == count


def test_the_doctor_sizes_the_tower_and_a_photo(monkeypatch):
    def rows(**flags):
        settings = DoctorSettings(model=SMOLVLM, load_format="dummy", **flags)
        return [
            row.text for row in pictures.describe_pictures(settings, OpenedModel.of(settings), None)
        ]

    monkeypatch.setattr(pictures, "linear_flops_a_second", lambda *_: 1e12)
    # 93 million weights, and 13 tiles of 214 GFLOP before 200 GFLOP in the decoder.
    weights, photo = rows()
    assert weights.startswith("Weights 176.6 MiB") and "832 tokens, and about 3.0s" in photo
    [refusal] = rows(hf_overrides='{"scale_factor": 5}')
    assert "needs scale_factor" in refusal
