"""The `kvrelay` command as real processes."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.certificates import self_issued
from tests.support.serve import launch, read_banner

KVRELAY = Path(sys.executable).with_name("kvrelay")
SMALL = ["--port=0", "--grpc-port=0", "--max-model-len=128", "--kv-cache-memory-bytes=16MiB"]


def launch_serve(model, *flags, cwd=None, **variables):
    """Starts the installed command in a process group of its own, as a shell does."""
    options = {"cwd": cwd, "stderr": subprocess.PIPE, "start_new_session": True}
    return launch("serve", model, *SMALL, *flags, program=[KVRELAY], variables=variables, **options)


def children_of(process, count):
    """Returns them by role, once all have started."""
    while True:
        found = [(c.cmdline()[4:5], c) for c in psutil.Process(process.pid).children()]
        roles = {role[0]: child for role, child in found if role and role[0].isalpha()}
        if len(roles) == count:
            return roles
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def url_in(banner):
    return re.search(r"http://\S+", banner)[0]


def try_curl_line(banner, **variables):
    """Returns the events that the printed command streams."""
    line = banner.splitlines()[-1]
    environment = os.environ | {"no_proxy": "*"} | variables
    output = subprocess.check_output(line, shell=True, text=True, env=environment)
    *events, last = re.findall(r"^data: (.*)", output, re.MULTILINE)
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def survivors(processes):
    """Those still alive after a while. An orphan stays a zombie where nothing reaps it."""

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while (left := [p for p in processes if alive(p)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    return left


def flags_of(process):
    return dict(word.split("=", 1) for word in process.cmdline() if "=" in word)


def loads_torch(process):
    return any("libtorch" in mapping.path for mapping in process.memory_maps())


def error_of(*arguments):
    """The only line that a command which cannot start prints."""
    result = subprocess.run([KVRELAY, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    return line


class TestRunningMesh:
    @pytest.fixture(scope="class")
    @classmethod
    def process(cls, quick_model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("work")
        (folder / "my model's").symlink_to(quick_model)
        (folder / "engine.py").write_text("raise ImportError('this is the user\\'s own engine')")
        # Either variable would stop the children from starting, if it reached them.
        variables = {"KVRELAY_HOST": "no-such-address:", "KVRELAY_LOCAL_NODES": "0"}
        flags = ["--host=127.0.0.1", "--prefill-nodes=1", "--decode-nodes=1"]
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))  # for it to inherit
        with launch_serve("my model's", *flags, cwd=folder, **variables) as process:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            yield process

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def banner(cls, process):
        return read_banner(process)

    def test_the_printed_curl_line_streams_a_chat_under_the_given_name(self, banner):
        events = try_curl_line(banner)
        assert {(event["object"], event["model"]) for event in events} == {
            ("chat.completion.chunk", "my model's")
        }
        assert any(choice["finish_reason"] for event in events for choice in event["choices"])

    def test_every_node_is_ready(self, banner):
        nodes = httpx.get(f"{url_in(banner)}/mesh", trust_env=False).json()["nodes"]
        states = sorted((node["role"], node["state"]) for node in nodes)
        assert states == [("decode", "ready"), ("prefill", "ready")]

    def test_every_child_may_open_as_many_files_as_the_system_allows(self, process):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for child in children_of(process, 3).values():
            assert child.rlimit(resource.RLIMIT_NOFILE) == (hard, hard)

    def test_only_nodes_load_torch(self, process):
        processes = children_of(process, 3) | {"serve": psutil.Process(process.pid)}
        with_torch = {role for role, each in processes.items() if loads_torch(each)}
        assert with_torch == {"prefill", "decode"}

    def test_nodes_share_one_nameless_file_of_marks(self, process):
        nodes = [children_of(process, 3)[role] for role in ("prefill", "decode")]
        paths = [flags_of(node)["--core-marks"].replace("self", str(node.pid)) for node in nodes]
        assert Path(paths[0]).samefile(paths[1])
        assert Path(paths[0]).stat().st_nlink == 0


def test_a_lone_decode_node_on_one_cpu_serves_a_model_without_a_chat_template(
    quick_model, tmp_path
):
    model = shutil.copytree(
        quick_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja")
    )
    config = json.loads((model / "tokenizer_config.json").read_text())
    config.pop("chat_template", None)
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    cpu = max(os.sched_getaffinity(0))

    with launch_serve(model, "--prefill-nodes=0", f"--cpus={cpu}") as process:
        assert try_curl_line(read_banner(process))[0]["object"] == "text_completion"
        children = children_of(process, 2)
        assert children.keys() == {"decode", "router"}
        threads = [thread.id for child in children.values() for thread in child.threads()]
        assert {frozenset(os.sched_getaffinity(thread)) for thread in threads} == {frozenset([cpu])}


@pytest.mark.parametrize(
    ("stop", "ready"),
    [
        (signal.SIGINT, False),
        (signal.SIGTERM, False),
        (signal.SIGKILL, False),
        (signal.SIGINT, True),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, True, marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "name", "ready" if value else "starting"),
)
def test_no_child_outlives_serve(quick_model, stop, ready):
    with launch_serve(quick_model) as process:
        if ready:
            read_banner(process)
        children = children_of(process, 3).values()
        os.killpg(process.pid, stop)  # to the group, as a terminal sends Ctrl-C
        assert survivors(children) == []
        log = process.communicate()[1]
    assert process.returncode == (-stop if stop == signal.SIGKILL else 0)
    assert "Traceback" not in log
    assert not re.search(r"^\S+ \S+ +error:", log, re.MULTILINE)


def test_a_guarded_mesh_restarts_its_children_and_keeps_its_secrets(quick_model, tmp_path):
    certificate, key, _ = self_issued("public.test", tmp_path)
    tls = f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}"
    patience = "--resume-timeout=120"  # on a crowded machine, a restart outlasts the default
    with launch_serve(quick_model, *tls, patience, KVRELAY_API_KEY="sesame") as process:
        banner = read_banner(process)
        before = children_of(process, 3)
        token = before["decode"].environ()["KVRELAY_MESH_TOKEN"]
        assert "KVRELAY_API_KEY" not in before["decode"].environ()
        visible = str([child.cmdline() for child in before.values()])
        port = flags_of(before["prefill"])["--port"]
        before["prefill"].kill()
        before["decode"].terminate()
        assert survivors([before["prefill"], before["decode"]]) == []
        assert try_curl_line(banner, KVRELAY_API_KEY="sesame")  # it waits for the new decode node
        assert len({*before.values(), *children_of(process, 3).values()}) == 5
        process.terminate()
        visible += banner + process.communicate()[1]
    assert f"prefill node on port {port} ended on signal 9" in visible
    assert "exited with status 0. Starting it again" in visible
    assert not any(secret in visible for secret in (token, "sesame"))


@pytest.mark.slow
def test_serve_outlasts_a_change_to_its_weight_cache_and_to_its_model(tiny_model, tmp_path):
    """The write ends the decode node, and the router refuses the next one for its config."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    cache = tmp_path / "cache"
    with launch_serve(model, "--prefill-nodes=0", f"--cache-dir={cache}") as process:
        banner = read_banner(process)
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.001}))
        weights = max(cache.iterdir(), key=lambda path: path.stat().st_size)
        weights.chmod(0o644)
        with weights.open("r+b") as file:
            file.write(b"garbage" * 100)

        log = ""
        while "Loaded" not in log.partition("Starting every")[2]:
            line = process.stderr.readline()
            assert line, log
            log += line
        assert try_curl_line(banner)
    assert f"{weights} was written to" in log
    assert re.search(r"is refused: .* its config digest .* Starting every process of .* again", log)
    assert not weights.read_bytes().startswith(b"garbage")


def test_serve_runs_from_vllms_file_and_key(quick_model, tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("served_model_name: [tiny]\nswap_space: 4\nprefill_nodes: 0\ndtype: float\n")
    variables = {"KVRELAY_CONFIG": str(path), "VLLM_API_KEY": "s3cret"}
    with launch_serve(quick_model, "-tp", "1", **variables) as process:
        banner = read_banner(process)
        with httpx.Client(base_url=url_in(banner), trust_env=False) as client:
            assert client.get("/v1/models").status_code == 401
            models = client.get("/v1/models", headers={"authorization": "Bearer s3cret"}).json()
        process.terminate()
        log = process.stderr.read()
    assert [model["id"] for model in models["data"]] == ["tiny"]
    assert log.count("swap_space is ignored") == 1  # a child that read the file would warn too
    assert "s3cret" not in log + banner


def test_a_node_that_cannot_start_says_why(quick_model):
    with launch_serve(quick_model, "--kernels=abacus") as process:
        banner, log = process.communicate()
    assert (process.returncode, banner) == (1, "")
    assert re.search(r"(prefill|decode):\d+ +error: .*abacus", log)
    assert "exited with status 1" in log.splitlines()[-1]
    assert "Traceback" not in log


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port_is_one_line_before_the_model_is_looked_for(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = error_of("serve", "./missing", *SMALL, f"{flag}={port}")
    assert f"Cannot listen on 127.0.0.1:{port}: Address already in use" in line


def test_one_port_for_both_fronts_is_one_line():
    assert "both 8001" in error_of("serve", "./missing", "--port=8001")


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--tool-call-parser=pythonic", "pythonic is not supported"),
        ("--reasoning-parser=harmony", "harmony is not supported"),
        ('--override-generation-config={"beams": 2}', "cannot set beams"),
        ("-tp=9999", "needs a CPU for each rank"),
    ],
)
def test_a_bad_value_is_one_line_before_the_model_is_looked_for(flag, complaint):
    assert complaint in error_of("serve", "./missing", flag)


def test_a_bad_model_is_one_line(tmp_path):
    assert "does not exist" in error_of("serve", tmp_path / "missing", *SMALL)
    assert "has no config.json" in error_of("serve", tmp_path, *SMALL)


@pytest.mark.parametrize("command", ["serve", "prefill", "decode"])
def test_a_cpu_that_is_not_there_is_one_line(command):
    assert "--cpus names 99999" in error_of(command, "./missing", "--cpus=99999")


@pytest.mark.parametrize("command", ["prefill", "decode"])
def test_an_unguarded_node_beyond_loopback_does_not_start(command):
    log = subprocess.run([KVRELAY, command, "./missing", "--host=0.0.0.0"], capture_output=True)
    assert log.returncode == 1
    assert b"--insecure" in log.stderr.splitlines()[-1]


def test_help_loads_no_server():
    command = [sys.executable, "-X", "importtime", "-m", "launcher", "serve", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "launcher.serve.command" in imported
    assert not imported & {"torch", "numpy", "fastapi", "huggingface_hub"}
