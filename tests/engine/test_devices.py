"""Choosing and sizing a GPU, on machines that are made of files."""

import warnings
from unittest.mock import create_autospec

import pytest
import torch

from engine.devices import probe as probing
from engine.devices.cards import Card, find_cards
from engine.devices.choice import Probe, choose_device, probe_apart
from engine.devices.diagnosis import why_unusable
from engine.loading.gpu_budget import GpuMemory, plan_gpu_budget, staging_blocks
from engine.loading.kv_budget import KvBudget
from engine.settings import DeviceSettings, parse_share
from kvrelay.internal.errors import SetupError
from tests.support.kv import spec_of_size

GIB, TOKEN = 2**30, 2**17
ARC, RTX = Card("xpu", "8086:e20b", "xe"), Card("cuda", "10de:2684", "nvidia")
INTEGRATED = Card("xpu", "8086:a780", "i915", integrated=True)


def plug(root, address, card, category="0x030000"):
    folder = root / "sys/bus/pci/devices" / address
    folder.mkdir(parents=True)
    vendor, device = card.pci_id.split(":")
    for name, text in {"class": category, "vendor": f"0x{vendor}", "device": f"0x{device}"}.items():
        (folder / name).write_text(text + "\n")
    if card.driver:
        (folder / "driver").symlink_to(f"../../../bus/pci/drivers/{card.driver}")


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_cards_are_told_from_other_devices(tmp_path):
    assert find_cards(tmp_path) == []
    plug(tmp_path, "0000:00:02.0", INTEGRATED)
    plug(tmp_path, "0000:03:00.0", ARC)
    plug(tmp_path, "0000:04:00.0", Card("xpu", "8086:1521", "igb"), category="0x020000")
    plug(tmp_path, "0000:05:00.0", Card("xpu", "1a03:2000", "ast"))  # a server's own display
    touch(tmp_path / "dev/nvidiactl")
    assert find_cards(tmp_path) == [INTEGRATED, ARC, Card("cuda", "", "nvidia")]
    plug(tmp_path, "0000:06:00.0", RTX, category="0x030200")
    assert find_cards(tmp_path) == [INTEGRATED, ARC, RTX]


@pytest.mark.parametrize(
    ("card", "file", "advice"),
    [
        (None, None, "shows no Intel GPU"),
        (ARC._replace(driver=""), None, "has no driver. Install a kernel"),
        (ARC, None, "/dev/dri/by-path"),
        (ARC, "dev/dri/renderD128", "intel-ocloc intel-opencl-icd libze-dev"),
        (RTX._replace(driver="nouveau"), None, "the driver nouveau. Install NVIDIA's"),
        (RTX, None, "Container Toolkit"),
        (RTX, "dev/nvidiactl", "driver for CUDA 13.0"),
    ],
)
def test_what_a_card_lacks_is_named(tmp_path, monkeypatch, card, file, advice):
    def too_old():
        warnings.warn("The driver is too old.\nMore.", stacklevel=1)
        return False

    kind = card.kind if card else "xpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("ZE_AFFINITY_MASK", raising=False)
    monkeypatch.setattr(torch.version, kind, "13.0")
    monkeypatch.setattr(getattr(torch, kind), "is_available", too_old)
    if card:
        plug(tmp_path, "0000:03:00.0", card)
    if file:
        touch(tmp_path / file)
    problem = why_unusable(kind, tmp_path)
    assert "cannot use it: The driver is too old. " in problem
    assert advice in problem


def test_a_real_probe_says_which_torch_to_install():
    kind = "cuda" if torch.version.xpu else "xpu"
    with pytest.raises(SetupError, match=f"Cannot use --device {kind}.*make install DEVICE={kind}"):
        choose_device(DeviceSettings(model="", device=kind), probe_apart)


def test_a_probe_of_a_working_card_counts_and_times_it(monkeypatch):
    real_randn, threads = torch.randn, torch.get_num_threads()
    monkeypatch.setattr(probing, "why_unusable", lambda kind: None)
    monkeypatch.setattr(torch.xpu, "device_count", create_autospec(torch.xpu.device_count))
    monkeypatch.setattr(torch, "randn", lambda *shape, device: real_randn(shape))
    torch.xpu.device_count.return_value = 2
    assert probing.probe("xpu", cpu_threads=0) == Probe(cards=2)
    timed = probing.probe("xpu", threads)
    assert all(1e6 < flops < 1e15 for flops in (timed.gpu_flops, timed.cpu_flops))


def choose(cards, usable, **settings):
    def probe(kind):
        assert cards, "a machine without cards starts no child"
        return Probe(cards=1) if kind in usable else Probe("torch is too old.")

    return choose_device(DeviceSettings(model="", **settings), probe, lambda: cards).device


@pytest.mark.parametrize(
    ("cards", "usable", "settings", "device", "warns"),
    [
        ([], [], {}, "cpu", False),
        ([ARC], ["xpu"], {}, "xpu", False),
        ([ARC], [], {}, "cpu", True),
        ([ARC, RTX], ["xpu"], {}, "xpu", True),
        ([ARC], [], {"device": "cpu"}, "cpu", False),
        ([RTX], ["cuda"], {"kernels": "avx2"}, "cpu", False),
        ([ARC], [], {"kernels": "triton"}, "cpu", True),
        ([], [], {"kernels": "torch", "kv_cache_dtype": "fp8"}, "cpu", False),
        ([INTEGRATED], ["xpu"], {}, "cpu", False),
        ([INTEGRATED], ["xpu"], {"device": "xpu"}, "xpu", False),
    ],
)
def test_auto_takes_a_card_or_says_why_not(caplog, cards, usable, settings, device, warns):
    assert choose(cards, usable, **settings) == device
    assert ("is not used: torch is too old." in caplog.text) == warns


@pytest.mark.parametrize("settings", [{"device": "xpu"}, {"kv_cache_dtype": "fp8"}])
def test_what_needs_a_gpu_never_falls_back(settings):
    with pytest.raises(SetupError):
        choose([ARC], [], **settings)


def test_int8_kv_is_refused_on_a_gpu():
    assert choose([ARC], ["xpu"], device="cpu", kv_cache_dtype="int8") == "cpu"
    with pytest.raises(SetupError, match="--kv-cache-dtype int8 needs the CPU"):
        choose([ARC], ["xpu"], kv_cache_dtype="int8")


@pytest.mark.parametrize("text", ["0", "1.1", "-1", "nan", "most"])
def test_a_bad_share_is_refused(text):
    with pytest.raises(ValueError, match="such as 0"):
        parse_share(text)


def budget(taken, free=12, token_bytes=TOKEN, largest=None, **settings):
    settings = DeviceSettings(model="", **{"gpu_memory_utilization": 0.75} | settings)
    memory = GpuMemory(free * GIB, 12 * GIB, largest)
    return plan_gpu_budget(settings, 32_768, spec_of_size(token_bytes), taken * GIB, memory)


def test_the_pool_gets_what_is_left_of_its_share():
    assert budget(5, local_nodes=3)[:2] == (32_768, 32_768)
    assert budget(5, token_bytes=TOKEN // 2)[:2] == (65_536, 32_768)
    assert budget(5, free=7)[:2] == (14_336, 14_336)  # a desktop has the rest
    assert budget(5, kv_cache_memory_bytes=6 * GIB).tokens == 49_152
    assert budget(1, largest=3 * GIB)[:2] == (24_576, 24_576)


@pytest.mark.parametrize(
    ("taken", "settings", "complaint"),
    [
        (15, {}, "takes 15.0 GiB.* 9.0 GiB of the GPU's 12.0 GiB.*--quantization int4"),
        (8, {"max_model_len": 9000}, "lower --max-model-len, or --kv-cache-dtype fp8"),
        (8, {"kv_cache_memory_bytes": 4 * GIB}, "lower --kv-cache-memory-bytes"),
        (1, {"largest": GIB, "max_model_len": 9000}, "1.0 GiB at once. Lower --max-model-len"),
        (1, {"largest": GIB, "kv_cache_memory_bytes": 2 * GIB}, "at once. Lower --kv-cache"),
    ],
)
def test_what_cannot_fit_a_card_is_refused_with_remedies(taken, settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        budget(taken, **settings)


def test_staging_pins_a_power_of_two_within_its_budget():
    def pinned(free, longest=8192, largest=None, **flags):
        settings = DeviceSettings(model="", **flags)
        blocks = staging_blocks(settings, KvBudget(10**6, longest), TOKEN, free * GIB, largest)
        return blocks * 32 * TOKEN / GIB

    assert (pinned(64), pinned(64, longest=9000), pinned(7)) == (2, 4, 1)
    assert pinned(64, kv_staging_bytes=6 * GIB) == 4
    assert pinned(64, longest=9000, largest=3 * GIB) == 2
    with pytest.raises(SetupError, match=r"is 6\.0 GiB, but 5\.0 GiB"):
        pinned(5, kv_staging_bytes=6 * GIB)
