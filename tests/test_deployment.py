"""The Compose and Kubernetes files, as far as they can be checked without an engine."""

import dataclasses
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from kvrelay.internal.settings import CommonSettings
from launcher.arguments.flags import variable_name
from launcher.settings import ServeSettings

FOLDER = Path(__file__).parent.parent / "compose"
FLAGS = [field.name for field in dataclasses.fields(ServeSettings)]


def merged(base, patch):
    """As kustomize merges, for lists of named objects."""
    if isinstance(base, dict):
        return base | {key: merged(base.get(key), value) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(base[0], dict):
        by_name = ({each["name"]: each for each in items} for items in (base, patch))
        return list(merged(*by_name).values())
    return patch


def manifests():
    every_pod = yaml.safe_load((FOLDER / "kubernetes/every-pod/every-pod.yaml").read_text())
    for path in sorted(FOLDER.glob("kubernetes/**/*.yaml")):
        if path.stem not in ("kustomization", "every-pod") and not path.stem.endswith("-patch"):
            for each in yaml.safe_load_all(path.read_text()):
                yield merged(every_pod, each) if each["kind"] == "Deployment" else each


def pod(role):
    wanted = ("Deployment", f"kvrelay-{role}")
    [found] = [m for m in manifests() if (m["kind"], m["metadata"]["name"]) == wanted]
    return found["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    "each", [*manifests()], ids=lambda m: f"{m['kind']}-{m['metadata']['name']}"
)
def test_a_manifest_fits_the_kubernetes_schema(each):
    kubernetes_validate.validate(each, "1.33", strict=True)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_node_is_a_guaranteed_pod_of_whole_cores_that_routers_can_find(role):
    [node], [router] = pod(role)["containers"], pod("router")["containers"]
    assert node["resources"]["requests"] == node["resources"]["limits"]
    assert node["resources"]["limits"]["cpu"].isdigit()
    [service] = [m for m in manifests() if m["kind"] == "Service" and role in m["metadata"]["name"]]
    port = service["spec"]["ports"][0]["port"]
    assert service["spec"]["clusterIP"] == "None"
    assert f"--port={port}" in node["args"]
    assert f"--{role}={service['metadata']['name']}:{port}" in router["args"]


@pytest.mark.parametrize(
    ("device", "resource"), [("xpu", "gpu.intel.com/xe"), ("cuda", "nvidia.com/gpu")]
)
def test_a_gpu_decode_node_has_its_card_its_image_and_no_way_to_fall_back(device, resource):
    patch = yaml.safe_load((FOLDER / f"kubernetes/{device}/decode-patch.yaml").read_text())
    [base] = [
        m for m in manifests() if (m["kind"], m["metadata"]) == ("Deployment", patch["metadata"])
    ]
    kubernetes_validate.validate(patched := merged(base, patch), "1.33", strict=True)
    [node], [on_cpu] = (
        patched["spec"]["template"]["spec"]["containers"],
        pod("decode")["containers"],
    )
    assert node["args"] == [*on_cpu["args"], f"--device={device}"]
    assert node["resources"]["requests"] == node["resources"]["limits"]
    assert node["resources"]["limits"][resource] == "1"

    service = yaml.safe_load((FOLDER / f"{device}.yaml").read_text())["services"]["decode"]
    assert service["image"] == node["image"] == f"kvrelay:{device}"
    assert service["build"]["args"]["DEVICE"] == service["environment"]["KVRELAY_DEVICE"] == device


def test_the_kv_store_is_on_a_volume_that_the_nodes_can_write():
    patch = yaml.safe_load((FOLDER / "kubernetes/kv-store/node-patch.yaml").read_text())
    spec = patch["spec"]["template"]["spec"]
    [node], [volume] = spec["containers"], spec["volumes"]
    [claim] = [m for m in manifests() if m["kind"] == "PersistentVolumeClaim"]
    folder = node["env"][0]["value"]
    assert node["volumeMounts"] == [{"name": volume["name"], "mountPath": folder}]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]

    services = yaml.safe_load((FOLDER / "services.yaml").read_text())["services"]
    assert f"kv-store:{folder}" in services["node"]["volumes"]
    for name in ("compose.yaml", "two-hosts/compose.yaml"):
        assert "kv-store" in yaml.safe_load((FOLDER / name).read_text())["volumes"]
    assert re.search(f"install -d .* {folder}", (FOLDER / "Dockerfile").read_text())


def test_the_router_of_a_rag_stack_names_every_model_and_finds_its_nodes():
    patch = yaml.safe_load((FOLDER / "kubernetes/rag/router-patch.yaml").read_text())
    [router] = patch["spec"]["template"]["spec"]["containers"]
    assert {*pod("router")["containers"][0]["args"]} < {*router["args"]}
    assert "--prefill=kvrelay-encoder:7100" in router["args"]
    services = yaml.safe_load((FOLDER / "rag.yaml").read_text())["services"]
    for name in ("embed", "rerank"):
        assert pod(name)["containers"][0]["args"][-1] in router["args"]
        assert services[name]["command"][-1] in services["router"]["command"]
        assert f"{name}:7100" in services["router"]["environment"]["KVRELAY_PREFILL"]


def test_what_the_image_copies_is_not_ignored():
    copied = re.findall(r"^COPY (\w\S+)", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)
    assert {f"!{path}" for path in copied} <= {
        *(FOLDER.parent / ".dockerignore").read_text().split()
    }


def test_grace_periods_cover_the_drain():
    drain = CommonSettings(model="").drain_timeout
    services = (FOLDER / "services.yaml").read_text()
    assert int(re.search(r"GRACE_PERIOD:-(\d+)s", services)[1]) >= drain + 10
    assert pod("decode")["terminationGracePeriodSeconds"] >= drain + 15
    [router] = pod("router")["containers"]
    [own] = [each["value"] for each in router["env"] if each["name"] == "KVRELAY_DRAIN_TIMEOUT"]
    assert pod("router")["terminationGracePeriodSeconds"] >= int(own) + 15


def test_routers_find_a_new_pod_before_an_update_stops_the_next():
    for each in manifests():
        if each["kind"] == "Deployment":
            assert each["spec"]["minReadySeconds"] >= 30
        if each["spec"].get("clusterIP") == "None":
            assert each["spec"]["publishNotReadyAddresses"]


def test_every_flag_and_variable_that_they_set_exists():
    text = "".join(path.read_text() for path in [*FOLDER.rglob("*.yaml"), FOLDER / "Dockerfile"])
    code = re.sub(r"#.*", "", text)
    assert set(re.findall(r"KVRELAY_\w+", code)) <= set(map(variable_name, [*FLAGS, "config"]))
    commands = "".join(re.findall(r"\[(?:router|prefill|decode), --.*", code))
    flags = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", commands)}
    assert {"port", "decode"} <= flags <= set(FLAGS)
