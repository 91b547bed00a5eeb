import json
import logging

import pytest

from engine.devices.choice import Probe
from kvrelay.internal.errors import SetupError
from launcher.placement import beside_gpu
from launcher.placement.nodes import place_beside_gpu
from launcher.placement.topology import read_topology
from launcher.settings import ServeSettings
from tests.launcher.machines import server, with_quota


def test_prefill_nodes_get_all_cores_but_one_for_each_gpu(tmp_path):
    topology = read_topology(server(tmp_path, sockets=2, cores=4))
    mesh = place_beside_gpu(topology)
    assert [(str(p.cpus), str(p.borrow_cpus)) for p in mesh.prefill] == [("1-3", ""), ("4-7", "")]
    assert [node.pin_threads for node in (*mesh.decode, *mesh.prefill)] == [False, True, True]
    assert mesh.cpu_nodes == 2, "the GPU's node takes no share of the memory"
    assert str(place_beside_gpu(topology, None, 1, 2).prefill[0].cpus) == "2-7"
    assert place_beside_gpu(topology, None, 0).prefill == []


def test_a_quota_of_one_core_is_shared_and_not_pinned(tmp_path):
    topology = read_topology(with_quota(server(tmp_path, sockets=1, cores=4), 1))
    [node] = place_beside_gpu(topology).prefill
    assert (len(node.cpus), node.pin_threads) == (1, False)


@pytest.mark.parametrize(
    ("flags", "cpu_tflops", "weights", "count", "said"),
    [
        ({}, 1, 1, 0, "No prefill node, since the CPU has only 1.0 TFLOPS to the GPU's 100.0"),
        ({}, 20, 1, None, "predicted to help"),
        ({}, 20, 600, 0, "over half of the free memory"),
        ({"prefill_nodes": 2}, 1, 1, 2, ""),
        ({"disaggregate": "always"}, 1, 1, None, ""),
        ({"disaggregate": "never"}, 99, 1, 0, "never"),
    ],
)
def test_a_prefill_node_is_asked_for_or_predicted_to_help(
    tmp_path, monkeypatch, caplog, flags, cpu_tflops, weights, count, said
):
    def probe(kind, cpu_threads):
        assert cpu_threads == (0 if flags else 3), "timed only where that decides"
        return Probe(None, 1, 100e12, cpu_tflops * 1e12)

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(beside_gpu, "free_memory_bytes", lambda: 1000)
    (tmp_path / "model.safetensors").write_bytes(bytes(weights))
    topology = read_topology(server(tmp_path, sockets=1, cores=4))
    settings = ServeSettings(model=str(tmp_path), device="xpu", **flags)
    settled = beside_gpu.settle_device(settings, topology, probe)
    assert beside_gpu.count_prefill_nodes(*settled).prefill_nodes == count
    assert said in caplog.text


def test_a_second_copy_of_the_weights_is_not_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(beside_gpu, "free_memory_bytes", lambda: 1000)
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00001.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("model-00001-of-00001", "consolidated"):
        (tmp_path / f"{name}.safetensors").write_bytes(bytes(400))
    settings = ServeSettings(model=str(tmp_path), device="xpu")
    probe = Probe(None, 1, 100e12, 20e12)
    assert beside_gpu.count_prefill_nodes(settings, probe).prefill_nodes is None


@pytest.mark.parametrize(
    ("device", "kernels", "expected"),
    [
        ("cuda", "avx2", ["avx2", "auto"]),
        ("cuda", "torch", ["auto", "torch"]),
        ("cpu", "avx2", ["avx2", "avx2"]),
        ("cpu", "torch", ["torch", "torch"]),
    ],
)
def test_kernels_go_to_the_nodes_that_have_them(device, kernels, expected):
    settings = ServeSettings(model="", device=device, kernels=kernels)
    assert [beside_gpu.kernels_of(role, settings) for role in ("prefill", "decode")] == expected


def test_decode_nodes_take_the_visible_cards_in_turn(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    cards = [beside_gpu.card_of(node, "cuda", Probe(cards=2)) for node in range(3)]
    assert [card["CUDA_VISIBLE_DEVICES"] for card in cards] == ["5", "2", "5"]
    assert beside_gpu.card_of(0, "cuda", Probe(cards=1)) == {}


def test_decode_nodes_share_a_card_only_if_their_shares_fit(tmp_path):
    topology = read_topology(server(tmp_path, sockets=1, cores=4))

    def settle(**flags):
        settings = ServeSettings(model="", device="cuda", **flags)
        return beside_gpu.settle_device(settings, topology, lambda *_, **__: Probe(cards=2))

    settle(decode_nodes=2)
    settle(decode_nodes=3, gpu_memory_utilization=0.45)
    settle(decode_nodes=3, kv_cache_memory_bytes=2**30)
    with pytest.raises(SetupError, match=r"each take 0\.9 .* --decode-nodes 2"):
        settle(decode_nodes=3)
