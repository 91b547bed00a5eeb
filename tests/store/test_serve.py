"""The store as a user meets it: real processes that are stopped or killed."""

import random
import re
import subprocess

import psutil
import pytest

from tests.mesh.tiny import POOL_TOKENS, assert_agrees, flags, prompt_of
from tests.support.metrics import Scrape
from tests.support.models.checkpoints import load_oracle
from tests.support.serve import KVRELAY, connect, launch, read_banner, serve
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_a_warmed_file_outlives_a_drain_for_its_own_key_alone(quick_model, tmp_path):
    def run(*words, typed=""):
        command = [*KVRELAY, *map(str, words)]
        return subprocess.run(command, input=typed, capture_output=True, text=True, check=True)

    def cached(*more):
        ran = run("chat", mesh.url, "--file", notes, "--max-tokens=1", *more, typed="Why?\n")
        return int(re.search(r"\(([\d,]+) cached", ran.stderr)[1].replace(",", ""))

    (notes := tmp_path / "notes.txt").write_text("The key is under the mat. " * 300)
    store = f"--kv-store-dir={tmp_path}/store", *flags(POOL_TOKENS)
    with serve(quick_model, *store) as mesh:
        warmed = run("warm", mesh.url, "--file", notes, "--api-key=alice").stdout
    tokens = int(re.search(r": ([\d,]+) tokens", warmed)[1].replace(",", ""))
    with serve(quick_model, *store) as mesh:
        assert cached("--api-key=alice") > tokens - 64
        assert cached("--api-key=bob") == 0
        mesh.idle_nodes()
        metrics = Scrape(mesh.http.get("/metrics").text)
        assert metrics.sum("kvrelay_disk_hit_tokens_total") > tokens - 64
        assert metrics.sum("kvrelay_store_bytes", role="decode") > 0
        assert re.search(r"decode +\S+ +[\d.]+ MiB +64.0 GiB", run("status", mesh.url).stdout)


def test_every_answer_is_right_through_kills_of_every_process_in_mid_write(quick_model, tmp_path):
    oracle = load_oracle(quick_model)
    seeded = random.Random(0)
    store = tmp_path / "store"
    words = "serve", quick_model, "--port=0", "--grpc-port=0", f"--kv-store-dir={store}"
    previous = None
    for seed in range(4):
        with launch(*words, *flags(POOL_TOKENS)) as process:
            where = re.search(r"(http://\S+) \(gRPC on port (\d+)", read_banner(process))
            processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
            with connect(where[1], int(where[2])) as mesh:
                if previous:
                    answer = mesh.generate(previous, max_tokens=4, cache_salt="")
                    assert answer.cached >= 32
                    assert_agrees(oracle, previous, answer)
                previous = prompt_of(3000, seed)
                call = mesh.start(previous, max_tokens=4, cache_salt="")
                block = seeded.randrange(4, 60)
                wait_for(lambda s=seed, b=block: len([*store.glob(f"v1/*/*/*-{b}-0.kv")]) > s)
                for each in processes:
                    each.suspend()
                for each in processes:
                    each.kill()
                call.cancel()
