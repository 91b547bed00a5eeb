import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from engine.backends.cpu import _native
from engine.backends.cpu.backend import NativeBackend
from engine.devices.cards import Card
from engine.devices.choice import Probe
from engine.graph.cache_layout import CacheLayout
from engine.kv.spec import CacheSpec
from engine.loading import kernel_sets
from engine.loading.gpu_budget import GpuMemory
from engine.loading.opened_model import OpenedModel
from launcher.doctor import first_token, gpus
from launcher.doctor.fit import fit_on_cpu, fit_on_gpu
from launcher.doctor.formats import busiest_format, estimated_formats
from launcher.doctor.gpus import describe_gpus
from launcher.doctor.host import describe_cpu
from launcher.doctor.kernels import report_kernels
from launcher.doctor.settings import DoctorSettings
from launcher.doctor.software import describe_software
from launcher.placement.topology import read_topology
from tests.engine.harness import shared_pool
from tests.launcher.machines import server, with_quota, write
from tests.support import gpu_stand_in
from tests.support.gpu_stand_in.device import StandIn

GIB = 2**30
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def doctor(*arguments, **variables):
    command = [sys.executable, "-m", "launcher", "doctor", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return result.returncode, re.sub(r"\n {10,}", " ", result.stdout + result.stderr)


def config_only(folder, **config):
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(LLAMA_8B | config))
    return folder / "model"


def test_a_whole_report_needs_no_weights_and_tells_no_secret(tmp_path):
    model = config_only(tmp_path, hidden_size=512, intermediate_size=64, num_hidden_layers=2)
    secrets = dict.fromkeys(["HF_TOKEN", "KVRELAY_API_KEY", "KVRELAY_MESH_TOKEN"], "hunter2")
    flags = ["--context=100", "--device=cuda", "--kernels=torch"]
    _, text = doctor(model, *flags, HOME=str(tmp_path), **secrets, **gpu_stand_in.environment())
    assert f"CPU kernels ({_native.builds()[0]})" in text
    assert len(re.findall(r" (\d\d) of \1 agree", text)) == 14, text
    assert "~/model" in text
    assert "Estimated room on the GPU" in text
    assert not any(private in text for private in ("hunter2", str(tmp_path)))
    assert len(re.findall(r"(Local|From a prefill node) +about \d", text)) == 4


@pytest.mark.slow
def test_a_draft_model_is_sized_without_its_weights(quick_model, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((quick_model / name).read_bytes())
    config = json.dumps({"model": str(tmp_path)})
    _, text = doctor(quick_model, "--context=100", f"--speculative-config={config}")
    assert re.search(r"Draft model .* as int4: [\d.]+ MiB on each decode node", text), text


@pytest.mark.slow
def test_an_encoder_is_sized_and_timed_without_its_weights(tmp_path):
    sizes = {"vocab_size": 30522, "hidden_size": 384, "intermediate_size": 1536}
    sizes |= {"num_hidden_layers": 6, "num_attention_heads": 12, "max_position_embeddings": 512}
    model = config_only(tmp_path, model_type="bert", **sizes)
    code, text = doctor(model)
    assert code == 0 and "embeds in 384 dimensions, with a limit of 512 tokens" in text, text
    assert re.search(r"As bfloat16 +Weights 42.6 MiB. About [\d,]+ tokens a second", text), text


def test_a_missing_device_is_a_problem_with_its_remedy():
    kind = "cuda" if torch.version.xpu else "xpu"
    status, text = doctor(f"--device={kind}")
    assert status == 1
    assert re.search(f"PROBLEM: Cannot use --device {kind}.*make install DEVICE={kind}", text)


def test_a_wrong_kernel_is_named(monkeypatch):
    def miscompiled(program, weights, build, pool):
        is_plain_linear = [each.op for each in program.instructions] == ["linear"]
        if is_plain_linear and "int4" in weights.formats.values():
            weights[program.matrices[0]][:] = 0
        return NativeBackend(program, weights, build, pool)

    monkeypatch.setattr(kernel_sets, "NativeBackend", miscompiled)
    rows = report_kernels(kernel_sets.CpuKernels("portable", shared_pool()), 16)
    problems = [(row.label, row.text.partition(":")[0]) for row in rows if row.verdict]
    assert problems == [("int4", "linear"), ("int4", "wide linear")]


@pytest.mark.parametrize(
    ("others", "complaint"),
    [
        ({"triton_xpu": "3.7.1"}, None),
        ({}, "torch needs triton-xpu==3.7.1, and none is installed"),
        ({"triton_xpu": "3.6.0"}, "and 3.6.0 is installed"),
        ({"triton_xpu": "3.7.1", "triton": "3.7.1"}, "overwrite each other"),
        ({"triton_xpu": "3.7.1", "intel_extension_for_pytorch": "2.8.0"}, "cannot run on torch"),
    ],
)
def test_versions_that_do_not_go_together(tmp_path, others, complaint):
    needs = "Requires-Dist: triton-xpu==3.7.1\nRequires-Dist: absent; extra == 'more'"
    for name, version in ({"torch": f"2.13.0+xpu\n{needs}"} | others).items():
        write(tmp_path, {f"{name}-0.dist-info/METADATA": f"Name: {name}\nVersion: {version}"})
    rows = describe_software(metadata.distributions(path=[str(tmp_path)]))
    problems = [complaint in row.text for row in rows if row.verdict]
    assert problems == [True] * bool(complaint)


def test_a_quota_and_refused_amx_are_warned_of(tmp_path):
    root = with_quota(server(tmp_path, sockets=2, cores=4), 2)
    write(root, {"proc/cpuinfo": "model name\t: A Xeon\nflags\t\t: fpu avx2 amx_bf16"})
    rows = {row.label: row for row in describe_cpu(read_topology(root), ["avx2"], root)}
    assert (rows["CPU"].text, rows["Features"].text) == ("A Xeon", "avx2 amx_bf16")
    assert rows["Usable"].text == "cores 8, threads 16, NUMA nodes 2"
    assert [label for label, row in rows.items() if row.verdict] == ["Quota", "AMX"]


def test_a_card_that_torch_cannot_use_is_a_warning():
    *_, found, reason = describe_gpus([Card("xpu", "8086:e20b", "")], {"xpu": Probe("No driver.")})
    assert found.text == "Intel card 8086:e20b, with the kernel driver missing"
    assert reason == ("xpu", "No driver.", "warning")


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_card_is_described_by_the_properties_that_torch_has(monkeypatch, kind):
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    declared = re.search(rf"class _{kind.title()}DeviceProperties:\n((?: .*\n)+)", stubs)[1]
    facts = {name: f"<{name}>" for name in re.findall(r"(\w+): ", declared)}
    facts = SimpleNamespace(**facts | {"total_memory": 12 * GIB})
    getter = create_autospec(getattr(torch, kind).get_device_properties, return_value=facts)
    monkeypatch.setattr(getattr(torch, kind), "get_device_properties", getter)
    rows = {row.label: row.text for row in describe_gpus([], {kind: Probe(cards=1)})}
    assert rows[f"{kind}:0"].startswith("<name>, 12.0 GiB, ")


def test_an_arc_without_level_zeros_headers_is_told_the_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("ZE_PATH", str(tmp_path))
    assert any("libze-dev" in row.text for row in gpus._triton_needs("xpu"))
    assert not any("libze-dev" in row.text for row in gpus._triton_needs("cuda"))


def opened(folder, **flags):
    settings = DoctorSettings(model=str(folder), device="xpu", load_format="dummy", **flags)
    return settings, OpenedModel.of(settings)


def test_an_8b_model_fits_a_12_gb_card_once_it_is_quantised(tmp_path):
    def rows(**flags):
        return list(fit_on_gpu(*opened(model, **flags), 8192, GpuMemory(12 * GIB, 12 * GIB)))

    def tokens(row):
        return int(re.search(r"KV for ([\d,]+)", row.text)[1].replace(",", ""))

    model = config_only(tmp_path)
    plain, _, int4 = rows()
    assert plain[1:] == ("Weights 15.0 GiB. They do not fit", "warning")
    assert int4.text.startswith("Weights 5.2 GiB.")
    assert 3 * GIB < tokens(int4) * 2**17 < (10.8 - 5.2) * GIB
    assert tokens(rows(kv_cache_dtype="fp8")[2]) // 64 == tokens(int4) // 32
    awq = rows(hf_overrides='{"quantization_config": {"quant_method": "awq"}}')[0]
    assert (awq.label, awq.text[:16]) == ("As saved, int4", "Weights 6.0 GiB.")


def test_int8_kv_is_counted_on_decode_nodes_alone(tmp_path):
    def room(**flags):
        settings, model = opened(folder, **flags)
        return next(
            fit_on_cpu(settings, model, 8192, SimpleNamespace(cpu_nodes=2, pools=1), 64 * GIB)
        ).text

    folder = config_only(tmp_path)
    assert room().endswith("12 such prompts")
    assert room(kv_cache_dtype="int8") == f"{room()}, or 24 on a decode node"


@pytest.mark.parametrize(
    "options",
    [
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn", "mlp.gate"]},
        {"quant_method": "awq", "modules_to_not_convert": ["model.layers.*.self_attn."]},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}},
        {"quant_method": "gptq", "bits": 4, "ignore": ["re:.*[qkvo]_proj", "re:("]},
    ],
)
def test_modules_that_a_checkpoint_left_as_floats_are_counted_so(tmp_path, options):
    _, model = opened(config_only(tmp_path, quantization_config=options))
    for matrix, format in estimated_formats(model, model.precision).items():
        assert format == ("int4" if ".mlp." in matrix.parts[0][0] else "bfloat16")


def test_only_the_experts_of_gpt_oss_are_counted_as_mxfp4(tmp_path):
    config = {"model_type": "gpt_oss", "num_local_experts": 4, "num_hidden_layers": 2}
    _, model = opened(
        config_only(tmp_path, **config, quantization_config={"quant_method": "mxfp4"})
    )
    precision = model.precision.on_cpu()
    for matrix, format in estimated_formats(model, precision).items():
        assert format == ("mxfp4" if ".experts." in matrix.parts[0][0] else "bfloat16")
    assert busiest_format(model, precision) == "mxfp4"


def test_a_prompts_time_is_its_arithmetic_at_the_timed_rates(tmp_path, monkeypatch):
    monkeypatch.setattr(first_token, "_flops_a_second", lambda *_: 1e12)
    _, model = opened(config_only(tmp_path))
    seconds = first_token.prefill_seconds(kernel_sets.GpuKernels("torch", StandIn()), model, 8192)
    # 6.98 billion weights in its layers, and 32 layers of attention that are 4,096 wide.
    assert seconds == pytest.approx((2 * 6.98e9 + 2 * 32 * 4096 * 8192) * 8192 / 1e12, rel=1e-3)


def test_a_slow_link_decides_a_route():
    shape = CacheSpec(CacheLayout.full(32), 8, 128, torch.bfloat16)  # 1.07 GB for this prompt
    rows = [row.text for row in first_token.routes(shape, 8192, on_cpu=4.0, on_gpu=0.5)]
    assert [text.split()[1] for text in rows] == ["500ms", "4.0s", "4.1s", "8.6s"]
    assert ["the link decides" in text for text in rows] == [False, False, False, True]
