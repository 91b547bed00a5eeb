"""Nodes of one rank and of two, as real processes."""

import functools
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from kvrelay.internal.host.cpus import CpuList
from tests.support.faults.cluster import Node, routed
from tests.support.faults.streams import Job, Stream, agree
from tests.support.models.checkpoints import save_tiny
from tests.support.serve import serve
from tests.support.waiting import wait_for

CPUS = CpuList(sorted(os.sched_getaffinity(0))[:2])
FLAGS = ["--dtype=float32", "--kv-cache-memory-bytes=32M", f"--cpus={CPUS}"]
SPECULATION = '--speculative-config={"method": "ngram", "num_speculative_tokens": 4}'
GREEDY, SEEDED, LONG = Job(2, 900, 20), Job(3, 70, 20), Job(4, 70, 150)

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="two ranks need two CPUs")


class Nodes:
    """Prefill and decode nodes by their number of ranks, and routers in front of some."""

    def __init__(self, model, folder, stack):
        def start(role, ranks, *more):
            arguments = [str(model), *FLAGS, f"--tensor-parallel-size={ranks}", *more]
            return Node(role, arguments, folder, stack)

        self.model, self._stack = model, stack
        self._prefill = {ranks: start("prefill", ranks) for ranks in (1, 2)}
        self._decode = {1: start("decode", 1), 2: start("decode", 2, SPECULATION)}
        self._router = functools.cache(self._start_router)

    def prefill(self, ranks):
        return ready(self._prefill[ranks])

    def decode(self, ranks):
        return ready(self._decode[ranks])

    def routed(self, prefill, *decodes):
        return self._router(self.prefill(prefill), *map(self.decode, decodes))

    def _start_router(self, prefill, *decodes):
        return self._stack.enter_context(routed(self.model, [prefill], list(decodes)))


def ready(node):
    """Starts it again if another test has ended it. In this file's order, none has."""
    if node.process.poll() is not None:
        node.log.write_text("")
    node.mend()
    wait_for(lambda: "Ready" in node.log.read_text() or node.process.poll(), 200)
    assert node.process.poll() is None, node.log.read_text()
    return node


@pytest.fixture(scope="module")
def started(tiny_model, tmp_path_factory):
    @functools.cache
    def start(kind):
        folder = model = tmp_path_factory.mktemp(kind)
        if kind == "experts":
            save_tiny(folder, "mixtral", num_local_experts=4)
            for path in tiny_model.glob("tokenizer*.json"):
                (folder / path.name).symlink_to(path)
        else:
            model = tiny_model
        return Nodes(model, folder, stack)

    with ExitStack() as stack:
        yield start


def follower_of(node):
    [follower] = psutil.Process(node.process.pid).children()
    return follower


@contextmanager
def ending(node, status):
    """Yields the node's rank 1. Afterwards the node must end, and that rank with it."""
    follower = follower_of(node)

    def gone():
        try:
            return follower.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    yield follower
    assert node.process.wait(90) == status
    wait_for(gone, 10)


@pytest.mark.parametrize("kind", ["dense", pytest.param("experts", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sizes", [pytest.param((2, 1), marks=pytest.mark.slow), (1, 2)])
def test_the_two_sides_may_differ_and_agree_with_single_ranks(started, kind, sizes):
    mixed, single = started(kind).routed(*sizes), started(kind).routed(1, 1)
    streams = [Stream(mixed.stub, job) for job in (GREEDY, SEEDED)]
    for stream in streams:
        assert agree(stream.result(), Stream(single.stub, stream.job).result())
        route = dict(stream.call.initial_metadata())["x-kvrelay-prefill"]
        assert route == mixed.prefills[0].link.address


def test_edits_drafts_and_cached_prefixes_work_across_ranks(started):
    nodes = started("dense")
    # The bias makes the output repeat itself, so that it is drafted.
    options = {"max_tokens": 60, "logit_bias": {7: 30, 8: 30}, "repetition_penalty": 1.01}
    prompt, answers = list(range(1000, 1200)), []
    for sizes in (2, 2), (1, 1):
        mesh = nodes.routed(*sizes).router
        mesh.generate([*prompt[:130], 5, 6], max_tokens=1, cache_salt="shared")
        answers.append(mesh.generate(prompt, cache_salt="shared", **options))
    assert answers[0].cached == 128 and set(answers[0].tokens) <= {7, 8}
    assert agree(answers[0].logprobs, answers[1].logprobs)
    metrics = nodes.routed(2, 2).router.http.get("/metrics")
    assert re.search(r"spec_decode_num_accepted_tokens_total\S* [1-9]", metrics.text)


def test_a_grammar_and_the_prompts_logprobs_work_across_ranks(started):
    options = {"regex": "(one two ){4}", "echo": True, "temperature": 0.8, "seed": 1}
    split, single = (
        list(started("dense").routed(1, ranks).router.start(range(1000, 1200), **options))
        for ranks in (2, 1)
    )
    assert "".join(message.text for message in split).endswith("one two " * 4)
    for field in ("prompt_logprobs", "logprobs"):
        ours, theirs = ([e for m in each for e in getattr(m, field)] for each in (split, single))
        assert ours and agree(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "mlps"), [("dense", 1), pytest.param("experts", 4, marks=pytest.mark.slow)]
)
def test_each_rank_holds_only_its_share_of_the_split_weights(started, kind, mlps):
    def weights(pid):
        [path] = {m.path for m in psutil.Process(pid).memory_maps() if m.path.endswith(".kvrelay")}
        return Path(path).stat().st_size // 4 - 9  # less the trailer

    def layers(heads, inner):
        """Of 64 channels. A head has 2 queries, a key, a value and 2 outputs, of 16 each."""
        router = 32 if mlps > 1 else 0  # padded, as a down projection's inputs are
        return 3 * 64 * (heads * 6 * 16 + mlps * (2 * inner + inner + -inner % 32) + router)

    nodes, vocabulary = started(kind), 49152 * 64
    assert weights(nodes.decode(1).process.pid) == 2 * vocabulary + layers(2, 144)
    assert weights(nodes.decode(2).process.pid) == 2 * vocabulary + layers(1, 64)
    assert weights(follower_of(nodes.decode(2)).pid) == vocabulary + layers(1, 80)


def test_the_ranks_sockets_are_on_loopback(started):
    node = started("dense").prefill(2)
    leader, follower = psutil.Process(node.process.pid), follower_of(node)
    ours, theirs = leader.net_connections("inet"), follower.net_connections("inet")
    assert {each.raddr for each in theirs} & {each.laddr for each in ours}  # gloo's pair
    assert {each.laddr.ip.removeprefix("::ffff:") for each in ours + theirs} == {"127.0.0.1"}
    assert not any(each.laddr for each in follower.net_connections("unix"))


def test_a_killed_rank_ends_its_node_and_the_stream_resumes_on_another(started):
    nodes = started("dense")
    mesh, node = nodes.routed(1, 1, 2), nodes.decode(2)
    expected = Stream(nodes.routed(1, 1).stub, LONG).result()
    for each in mesh.decodes:
        each.set_pace(0.2)
    streams = []
    while not streams or served_by(streams[-1]) != node.link.address:
        streams.append(Stream(mesh.stub, LONG))
    wait_for(lambda: len(streams[-1].tokens) > 1)
    with ending(node, status=1) as follower:
        follower.kill()
    assert len(streams[-1].tokens) < LONG.output_tokens
    nodes.decode(1).set_pace(0)
    assert all(agree(stream.result(), expected) for stream in streams)
    log = node.log.read_text()
    assert "error: Rank 1 ended on signal 9 (Killed), so this node ends." in log
    assert "Traceback" not in log


def served_by(stream):
    return dict(stream.call.initial_metadata())["x-kvrelay-decode"]


@pytest.mark.slow
def test_a_frozen_rank_ends_its_node_and_the_prompt_is_computed_elsewhere(started):
    nodes = started("experts")
    mesh, expected = nodes.routed(2, 1), Stream(nodes.routed(1, 1).stub, GREEDY).result()
    with ending(nodes.prefill(2), status=1) as follower:
        follower.suspend()
        assert agree(Stream(mesh.stub, GREEDY).result(), expected)


def test_no_rank_outlives_a_killed_node(started):
    node = started("dense").prefill(2)
    with ending(node, status=-signal.SIGKILL) as follower:
        follower.suspend()  # so that it cannot notice by itself
        node.process.kill()


@pytest.mark.slow
def test_a_node_drains_when_all_its_processes_are_signalled(started):
    nodes = started("experts")
    node, mesh = nodes.decode(2), nodes.routed(1, 2)
    node.set_pace(0.2)
    stream = Stream(mesh.stub, LONG)
    wait_for(lambda: stream.tokens)
    with ending(node, status=0) as follower:
        follower.terminate()
        node.process.terminate()
        node.set_pace(0)
        assert len(stream.result()) == LONG.output_tokens
    assert "error" not in node.log.read_text()


@pytest.mark.slow
def test_serve_splits_both_kinds_of_node(tiny_model, started):
    with serve(tiny_model, "-tp", "2", "--disaggregate=always", *FLAGS) as mesh:
        answer = Stream(mesh.stub, GREEDY).result()
        descendants = [each.cmdline() for each in psutil.Process().children(recursive=True)]
        ranks = [line for line in descendants if "rank" in line and "--core-marks" in str(line)]
    assert len(ranks) == 2
    assert agree(answer, Stream(started("dense").routed(1, 1).stub, GREEDY).result())


def test_a_size_that_does_not_fit_the_model_is_one_clear_error(tiny_model):
    command = [sys.executable, "-m", "launcher", "prefill", tiny_model, "--port=0", "-tp", "2"]
    command += ["--load-format=dummy", '--hf-overrides={"num_key_value_heads": 1}']
    # It returns only once every rank has closed the pipe.
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    [error] = [line for line in ended.stderr.splitlines() if "error" in line.lower()]
    assert ended.returncode == 1 and error.endswith("which is 1. These fit: 1.")
