"""Whatever worked with a release works with this checkout."""

import fcntl
import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from launcher.placement.core_claim import CoreClaim
from launcher.placement.topology import read_topology
from launcher.settings import ServeSettings
from tests.launcher.arguments.parsing import parse
from tests.launcher.machines import lay_out
from tests.release.deployment import deploy, run_bench, run_probe, server_facts
from tests.release.probe import json_facts

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/requests.json"))
SUBJECTS = ("python", "commands", "protos", "client", "wire", "http", "metrics")

# What each release's config.yaml must go on meaning.
CONFIGS = {
    "0.1.0": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "revision": "0123456",
        "port": 9000,
        "max_model_len": 8000,
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 4 * 2**30,
        "drain_timeout": 12,
        "quantization": "int8",
        "enable_prefix_caching": False,
        "allowed_origins": ("https://chat.example.com",),
        "served_model_name": ("small", "smol"),
        "hf_overrides": '{"rope_theta": 1000000.0}',
        "tensor_parallel_size": 2,
    }
}


def read_json(path):
    return json.loads(path.read_text())


def hold_claim(release, resource, claims_dir):
    """Plays a node of the release that started first. The claim counts until the file closes."""
    (claims_dir / resource).mkdir(parents=True)
    path = shutil.copy(release / f"{resource}-claim.json", claims_dir / resource / "0-old.json")
    file = path.open()
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    return tmp_path_factory.mktemp("deployment")


@pytest.fixture(scope="module")
def mesh(release, folder):
    with ExitStack() as stack:
        stack.enter_context(hold_claim(release, "memory", folder / "claims"))
        yield stack.enter_context(deploy(sys.executable, folder))


@pytest.fixture(scope="module")
def facts(release, mesh):
    released_requests = read_json(release / "requests.json")
    return run_probe(sys.executable, mesh)["facts"] | server_facts(mesh, released_requests)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_every_released_fact_is_still_true(release, facts, subject):
    released = set((release / f"{subject}.txt").read_text().splitlines())
    assert released
    broken = sorted(released - set(facts[subject]))
    assert not broken, "No longer true:\n" + "\n".join(broken)


def test_a_released_config_file_means_the_same(release):
    settings = parse(ServeSettings, "--config", str(release / "config.yaml"))
    assert settings == ServeSettings(**CONFIGS[release.name])


def test_bench_writes_all_that_its_released_json_had(release, mesh, tmp_path):
    written = read_json(run_bench(sys.executable, mesh, tmp_path / "bench"))
    released = read_json(release / "bench.json")
    assert set(json_facts("bench", released)) <= set(json_facts("bench", written))


@pytest.mark.parametrize("resource", ["cores", "memory"])
def test_a_released_node_can_read_our_claims(release, mesh, folder, resource):
    released = read_json(release / f"{resource}-claim.json")
    paths = [path for path in folder.glob(f"claims/{resource}/*.json") if path.stem != "0-old"]
    assert len(paths) == 2
    ours = {fact for path in paths for fact in json_facts("claim", read_json(path))}
    assert set(json_facts("claim", released)) <= ours


def test_our_nodes_count_a_released_claim_on_memory(release, mesh, folder):
    # Only the first node on a host measures its free memory. The others take that figure over.
    free = {read_json(path)["host_free_bytes"] for path in folder.glob("claims/memory/*.json")}
    assert free == {read_json(release / "memory-claim.json")["host_free_bytes"]}


def test_our_nodes_leave_cores_to_a_released_claim(release, tmp_path):
    pool = read_json(release / "cores-claim.json")["pool"]
    topology = read_topology(lay_out(tmp_path / "machine", [[(cpu,) for cpu in pool]]))
    with hold_claim(release, "cores", tmp_path / "claims"):
        ours = CoreClaim(str(tmp_path / "claims"), "decode", topology, None).placement.cpus
    assert set(ours) < set(pool)
