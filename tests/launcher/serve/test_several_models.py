"""`kvrelay serve` with several models, as real processes."""

import os
import pty
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import yaml

from kvrelay.internal.host.cpus import CpuList
from tests.support.models.checkpoints import save_quick_llama
from tests.support.models.encoders import save_encoder
from tests.support.serve import START_SECONDS, connect, launch, read_banner
from tests.support.waiting import wait_for

SMALL = {"port": 0, "grpc-port": 0, "max-model-len": 2048, "prefill-nodes": 0}
ONE_FITS = "600MiB"


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """It differs from the quick model only in its weights."""
    return save_quick_llama(tmp_path_factory.mktemp("other-llama"), seed=1)


def entry(name, folder, **flags):
    return {"model": str(folder), "served-model-name": name, **flags}


class Server:
    def __init__(self, process, mesh, config, log):
        self.process = process
        self.http = mesh.http
        self._config = config
        self.log = log.read_text

    def complete(self, model, **fields):
        body = {"model": model, "prompt": [5, 6, 7], "temperature": 0, "max_tokens": 8}
        return self.http.post("/v1/completions", json=body | {"ignore_eos": True} | fields)

    def text(self, model, **fields):
        reply = self.complete(model, **fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["text"]

    def states(self):
        return {each["id"]: each["state"] for each in self.http.get("/v1/models").json()["data"]}

    def nodes(self):
        """Returns the command line of each node's process."""
        lines = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(child.cmdline()))
        return [line for line in lines if "launcher router" not in line]

    def reload(self, **settings):
        """Returns the log line that says how it went."""

        def outcomes():
            return re.findall(r"(?:Reloaded|The reload failed).*", self.log())

        before = len(outcomes())
        self._config.write_text(yaml.safe_dump(SMALL | settings))
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: len(outcomes()) > before, START_SECONDS)
        return outcomes()[-1]


@contextmanager
def serving(folder, **settings):
    config, log = folder / "mesh.yaml", folder / "log"
    config.write_text(yaml.safe_dump(SMALL | settings))
    with launch("serve", f"--config={config}", log=log) as process:
        where = re.search(r"(http://\S+) \(gRPC on port (\d+)", read_banner(process))
        with connect(where[1], int(where[2])) as mesh:
            yield Server(process, mesh, config, log)
        process.terminate()
        assert process.wait(60) == 0
    assert "Traceback" not in log.read_text()


@contextmanager
def under_load(ask, clients=2):
    """Yields a list, which after the block has every answer."""
    stop = threading.Event()
    answers = []

    def keep_asking():
        while not stop.wait(0.05):
            answers.append(ask())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    for client in running:
        client.result()


def test_a_model_is_unloaded_when_idle_and_loaded_when_asked(tmp_path, quick_model):
    settings = {"model": str(quick_model), "served-model-name": "m", "idle-unload": "1s"}
    with serving(tmp_path, **settings, decode={"quantization": "int8"}) as server:
        wait_for(lambda: not server.nodes())
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/tokenize", json={"prompt": "Hi"}).status_code == 200
        assert server.states() == {"m": "unloaded"}

        assert "line" in server.reload(**settings, dtype="fast")
        assert "Reloaded" in server.reload(
            **settings | {"idle-unload": "1h"}, decode={"quantization": "int8"}, api_key="k"
        )
        assert server.complete("m").status_code == 401
        server.http.headers["authorization"] = "Bearer k"
        assert server.text("m")
        [node] = server.nodes()
        assert "--quantization=int8" in node


@pytest.mark.slow
def test_models_that_do_not_fit_together_take_turns(tmp_path, quick_model, other_model):
    models = [entry("a", quick_model), entry("b", other_model)]
    with serving(tmp_path, models=models, max_memory_bytes=ONE_FITS) as server:
        assert server.states() == {"a": "ready", "b": "unloaded"}
        first = server.text("")
        with under_load(lambda: (server.text("a"), len(server.nodes()))) as answers:
            assert server.text("b") != first
        assert set(answers) == {(first, 1)}

        pinned = [entry("a", quick_model, pinned=True), models[1]]
        outcome = server.reload(models=pinned, max_memory_bytes=ONE_FITS)
        assert re.search(r"may take 600.0 MiB .* the pinned a needs .* and b needs", outcome)


@pytest.mark.slow
def test_a_swap_loses_no_request_and_a_failed_one_changes_nothing(
    tmp_path, quick_model, other_model
):
    with serving(tmp_path, models=[entry("m", quick_model)]) as server:
        old = server.text("m")
        with under_load(lambda: server.text("m"), clients=1) as answers:
            broken = [entry("m", other_model, kernels="abacus")]
            assert "exited with status 1" in server.reload(models=broken, api_key="k")
            assert "does not exist" in server.reload(models=[entry("m", "./missing")])
            assert set(answers) == {old}
            assert "Reloaded" in server.reload(models=[entry("m", other_model)])
            new = server.text("m")
            wait_for(lambda: new in answers)
        assert new != old
        assert answers == sorted(answers, key=[old, new].index)
        wait_for(lambda: len(server.nodes()) == 1)
        assert str(other_model) in server.nodes()[0]

        [router] = [c for c in psutil.Process(server.process.pid).children() if c.children()]
        router.kill()
        wait_for(lambda: server.log().count("Listening at") == 2, START_SECONDS)
        wait_for(lambda: server.states() == {"m": "ready"})
        assert server.text("m") == new


@pytest.mark.slow
def test_a_chat_model_and_two_encoders_share_a_url_and_no_core_with_decoding(tmp_path, quick_model):
    embed = save_encoder(tmp_path / "embed")
    rerank = save_encoder(tmp_path / "rerank", task="score", pooling="cls")
    models = [entry("embed", embed), entry("chat", quick_model), entry("rerank", rerank)]
    with serving(tmp_path, models=models) as server:
        assert server.text("")
        assert server.http.post("/v1/embeddings", json={"input": "Hi"}).json()["model"] == "embed"
        ranked = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b", "c"]})
        assert len(ranked.json()["results"]) == 2
        wrong = server.http.post("/v1/embeddings", json={"model": "chat", "input": "Hi"})
        assert wrong.json()["error"]["message"] == "The model 'chat' cannot embed. Use 'embed'."
        nodes = {node["model"]: node for node in server.http.get("/mesh").json()["nodes"]}
    assert [nodes[name]["role"] for name in ("chat", "embed")] == ["decode", "prefill"]
    if len(os.sched_getaffinity(0)) > 1 and nodes["chat"]["cpus"]:  # or they are not pinned
        chat, *encoders = (CpuList.parse(nodes[n]["cpus"]) for n in ("chat", "embed", "rerank"))
        assert all(set(chat).isdisjoint(cpus) for cpus in encoders)


@pytest.mark.slow
def test_a_terminal_that_closes_stops_serve(quick_model):
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    ours, theirs = pty.openpty()
    with launch("serve", quick_model, *flags, stdin=theirs, stderr=subprocess.DEVNULL) as process:
        os.close(theirs)
        read_banner(process)
        os.close(ours)
        process.send_signal(signal.SIGHUP)  # as the terminal's shell would
        assert process.wait(60) == 0
