"""Real processes, harmed while a request is in each stage. `benchmarks.faults` is the long form."""

import functools
import math
import time

import psutil
import pytest

from kvrelay.v1.node_pb2 import WatchRequest
from kvrelay.v1.node_pb2_grpc import NodeStub
from tests.mesh.tiny import TOKEN_BYTES
from tests.support.faults.cluster import FAULTS, cluster
from tests.support.faults.streams import Job, Stream, agree
from tests.support.serve import STATUS_SECONDS, grpc_channel
from tests.support.waiting import wait_for

POOL_TOKENS = 16384
DECODING, TRANSFERRING, PREFILLING, QUEUED = JOBS = [
    Job(1, 70, 150),
    Job(2, 2000, 20),
    Job(3, 3000, 20),
    Job(4, 100, 20),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def started(quick_model, folder):
    flags = [f"--kv-cache-memory-bytes={POOL_TOKENS * TOKEN_BYTES}", "--drain-timeout=0.2"]
    with cluster(str(quick_model), folder, 1, flags, ["--max-num-seqs=3"]) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def undisturbed(started):
    return functools.cache(lambda job: Stream(started.stub, job).result())


@pytest.fixture
def mesh(started):
    """Afterwards, every node must be ready and hold nothing."""
    yield started
    mend(started)
    started.settle()


def mend(mesh):
    for node in (*mesh.prefills, *mesh.decodes):
        node.mend()


def in_mid_transfer(mesh, job, salt=""):
    """The first chunk has been written, and the last is held up."""
    [prefill], [decode] = mesh.prefills, mesh.decodes
    time.sleep(STATUS_SECONDS)  # for the status to count the last transfer
    received = mesh.entry(decode)["kv_bytes"]
    prefill.kv_link.most_bytes = job.prompt_tokens * TOKEN_BYTES // 2
    stream = Stream(mesh.stub, job, salt)
    wait_for(lambda: mesh.entry(decode)["kv_bytes"] > received)
    return stream


def one_in_each_stage(mesh):
    [prefill], [decode] = mesh.prefills, mesh.decodes
    decode.set_pace(0.2)
    streams = [Stream(mesh.stub, DECODING)]
    wait_for(lambda: len(streams[0].tokens) > 1)
    streams.append(in_mid_transfer(mesh, TRANSFERRING))
    wait_for(lambda: not mesh.entry(prefill)["backlog_seconds"])
    prefill.set_pace(1)
    streams.append(Stream(mesh.stub, PREFILLING))
    wait_for(lambda: mesh.entry(decode)["running"] == 3 and mesh.entry(prefill)["backlog_seconds"])
    streams.append(Stream(mesh.stub, QUEUED))
    wait_for(lambda: mesh.entry(decode)["waiting"] == 1)
    assert 0 < len(streams[0].tokens) < DECODING.output_tokens
    assert not any(stream.tokens for stream in streams[1:])
    return streams


def every_fault(*, quick):
    """The quick tier does some of the faults, since most wait on a real timeout."""
    cases = [f if f in quick else pytest.param(f, marks=pytest.mark.slow) for f in FAULTS]
    return pytest.mark.parametrize("fault", cases)


@every_fault(quick=("kill", "hang"))
def test_no_stream_is_lost_with_the_only_decode_node(mesh, undisturbed, fault):
    streams, [decode] = one_in_each_stage(mesh), mesh.decodes
    decode.harm(fault)
    wait_for(lambda: mesh.entry(decode)["state"] == "down")
    cause = {"freeze": "silent", "cut": "silent", "hang": "stuck"}.get(fault, "")
    assert cause in mesh.entry(decode)["reason"]
    streams.append(Stream(mesh.stub, QUEUED))  # one that comes in the gap waits too
    mend(mesh)
    for stream in streams:
        assert agree(stream.result(), undisturbed(stream.job))


@every_fault(quick=("cut",))
def test_no_stream_is_lost_with_the_only_prefill_node(mesh, undisturbed, fault):
    streams, [prefill], [decode] = one_in_each_stage(mesh), mesh.prefills, mesh.decodes
    prefill.harm(fault)
    prefill.kv_link.most_bytes = math.inf
    decode.set_pace(0)
    answers = [stream.result() for stream in streams]
    assert dict(streams[2].call.initial_metadata())["x-kvrelay-prefill"] == "local"
    if fault == "cut":
        assert mesh.entry(prefill)["state"] == "ready"
        assert list(mesh.entry(decode)["failed_links"]) == [prefill.kv_link.address]
        assert f"prefill node {prefill.kv_link.address} has failed" in decode.log.read_text()
    mend(mesh)
    assert all(map(agree, answers, map(undisturbed, JOBS)))


@pytest.mark.slow
def test_no_stream_is_lost_when_every_process_is_paused_past_every_deadline(mesh, undisturbed):
    streams = one_in_each_stage(mesh)
    nodes = [node.process for node in (*mesh.prefills, *mesh.decodes)]
    port = f"--port={mesh.router.url.rpartition(':')[2]}"
    [router] = [child for child in psutil.Process().children() if port in child.cmdline()]
    everyone = [router, *(psutil.Process(node.pid) for node in nodes)]
    for process in everyone:
        process.suspend()
    time.sleep(31)
    for process in everyone:
        process.resume()
    mend(mesh)
    for stream in streams:
        assert agree(stream.result(), undisturbed(stream.job))
    assert [node.poll() for node in nodes] == [None, None]


def test_clients_that_leave_in_any_stage_hold_nothing(mesh):
    for stream in one_in_each_stage(mesh):
        stream.call.cancel()
    assert [node["kv_tokens_held"] for node in mesh.settle()] == [0, 0]


def test_pages_given_up_in_mid_transfer_are_safe_to_reuse_at_once(mesh, undisturbed):
    # These leave the second no pages but those of the first.
    first, second = Job(5, 8000, 20), Job(6, 8100, 20)
    expected = undisturbed(second)
    mesh.decodes[0].set_pace(0.01)
    resident = Stream(mesh.stub, Job(7, 4000, 4000))
    wait_for(lambda: resident.tokens)
    cancelled = in_mid_transfer(mesh, first)
    waiting = Stream(mesh.stub, second)
    wait_for(lambda: mesh.entry(mesh.decodes[0])["waiting"])
    cancelled.call.cancel()
    mesh.prefills[0].kv_link.most_bytes = math.inf  # what was held up arrives late
    assert agree(waiting.result(), expected)
    resident.call.cancel()


def pieces_computed(node, folder):
    metadata = [("authorization", f"Bearer {(folder / 'token').read_text()}")]
    with grpc_channel(f"127.0.0.1:{node.port}") as channel:
        return next(NodeStub(channel).Watch(WatchRequest(), metadata=metadata)).counters.progress


def test_a_pass_outlives_its_decode_node_and_nothing_is_computed_again(mesh, folder):
    job, [prefill], [decode] = Job(8, 188 * 32 + 1, 10), mesh.prefills, mesh.decodes
    before = pieces_computed(prefill, folder)
    expected = Stream(mesh.stub, job).result()
    pieces = pieces_computed(prefill, folder) - before

    near_the_end = before + round(1.85 * pieces)
    prefill.set_pace(2, from_piece=near_the_end)
    stream = Stream(mesh.stub, job)
    wait_for(lambda: pieces_computed(prefill, folder) >= near_the_end)
    decode.harm("kill")
    assert pieces_computed(prefill, folder) < before + 2 * pieces
    mend(mesh)
    assert agree(stream.result(), expected)
    assert dict(stream.call.initial_metadata())["x-kvrelay-prefill"] == prefill.link.address
    # Taking the finished pass out of the cache may be a piece of its own.
    assert pieces_computed(prefill, folder) - before - 2 * pieces in (0, 1)


def test_the_second_of_two_with_one_prefix_loses_nothing_when_the_first_leaves(mesh, undisturbed):
    job, [prefill], [decode] = Job(9, 3000, 10), mesh.prefills, mesh.decodes
    expected = undisturbed(job)
    mesh.settle()
    before = mesh.entry(prefill)
    prefill.set_pace(0.2)
    first = Stream(mesh.stub, job, salt="both")
    wait_for(lambda: mesh.entry(prefill)["kv_bytes"] > before["kv_bytes"])
    second = Stream(mesh.stub, job, salt="both")
    wait_for(lambda: mesh.entry(decode)["waiting"])
    first.call.cancel()
    wait_for(lambda: not mesh.entry(decode)["waiting"])
    prefill.set_pace(0)
    assert agree(second.result(), expected)
    assert second.cached_tokens >= job.prompt_tokens - 32
    mesh.settle()
    assert (
        mesh.entry(prefill)["computed_tokens"] - before["computed_tokens"] < job.prompt_tokens + 32
    )


@pytest.mark.slow
def test_a_prefill_far_longer_than_any_timeout_is_left_alone(mesh, undisturbed):
    [prefill] = mesh.prefills
    prefill.set_pace(2)
    stream = Stream(mesh.stub, PREFILLING)
    with pytest.raises(TimeoutError):
        wait_for(lambda: stream.tokens or mesh.entry(prefill)["state"] != "ready", seconds=12)
    prefill.set_pace(0)
    assert agree(stream.result(), undisturbed(PREFILLING))
    assert dict(stream.call.initial_metadata())["x-kvrelay-prefill"] == prefill.link.address
