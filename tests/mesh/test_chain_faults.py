"""Real processes in a chain, of which one is harmed in the middle of its pass."""

import pytest

from tests.mesh.tiny import TOKEN_BYTES
from tests.support.faults.cluster import FAULTS, cluster
from tests.support.faults.streams import Job, Stream, agree
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

JOB = Job(2, 1000, 20)


@pytest.fixture(scope="module")
def mesh(quick_model, tmp_path_factory):
    flags = [f"--kv-cache-memory-bytes={8192 * TOKEN_BYTES}", "--drain-timeout=0.2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACED_TOKEN_SECONDS", "0.01")
        folder = tmp_path_factory.mktemp("cluster")
        with cluster(str(quick_model), folder, 1, flags, prefill_nodes=2, forked=True) as mesh:
            yield mesh


def chain_of(stream):
    return dict(stream.call.initial_metadata())["x-kvrelay-prefill-chain"].split(",")


@pytest.mark.parametrize("is_first", [True, False], ids=["first link", "last link"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_stream_outlives_a_link_unchanged(mesh, fault, is_first):
    def is_victim(node):
        passes = [each for each in mesh.entry(node)["passes"] if each["state"] == "computing"]
        return any(each["share"] > 0.2 and (each["begin"] == 0) == is_first for each in passes)

    expected = Stream(mesh.stub, JOB).result()
    for node in mesh.prefills:
        node.set_pace(0.5)
    stream = Stream(mesh.stub, JOB)
    victim = wait_for(lambda: next(filter(is_victim, mesh.prefills), None))
    victim.harm(fault)
    (survivor,) = set(mesh.prefills) - {victim}
    survivor.set_pace(0)
    assert agree(stream.result(), expected)
    assert set(chain_of(stream)) == {survivor.link.address}
    victim.mend()
    mesh.settle()
