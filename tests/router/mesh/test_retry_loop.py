"""The retry loop on its own, with a job that has one leg, one result and no tokens."""

from functools import partial

import pytest

from kvrelay.v1.decode_pb2 import Interruption
from router.errors import Overloaded, RetriesExhausted, Unavailable
from router.mesh.dispatch.failures import MAX_NODE_FAILURES
from router.mesh.dispatch.retry_loop import Attempt, run_with_retries
from router.mesh.nodes.call import Hung, Interrupted
from tests.router.mesh.test_policy import node

FULL = Interrupted(Interruption(cause=Interruption.CAUSE_FULL))
DRAINING = Interrupted(Interruption(cause=Interruption.CAUSE_DRAINING))
HUNG = Hung(Interruption(cause=Interruption.CAUSE_PREFILL_UNREACHABLE))  # as a prefill node's


class OneLeg:
    """Calls the first usable prefill node, which raises its error or gives its own address."""

    role = "prefill"

    def __init__(self, **errors):
        self.call_ids = []
        self.resumptions = []
        self._errors = errors
        self._nodes = [node(name, identity={"boot_id": name}).candidate() for name in errors]

    def plan(self, failures):
        usable = [each for nodes in failures.nodes_to_try(self._nodes) for each in nodes]
        return Attempt(usable[0], (), partial(self._call, usable[0].address)) if usable else None

    def check_worth_waiting(self, failures):
        raise Unavailable("None will come.")

    async def _call(self, address, call_id, span):
        self.call_ids.append(call_id)
        if self._errors[address]:
            raise self._errors[address]
        yield address

    async def results(self):
        return [each async for each in run_with_retries(self, "r", "", self.resumptions.append)]


async def test_it_moves_on_from_nodes_that_are_full_draining_or_hung(caplog):
    job = OneLeg(a=FULL, b=DRAINING, c=HUNG, d=None)
    assert await job.results() == ["d"]
    assert job.call_ids == ["r", "r.1", "r.2", "r.3"]
    assert job.resumptions == ["full", "draining", "prefill_unreachable"]
    assert caplog.messages == ["Request r on c: prefill unreachable"]


@pytest.mark.parametrize(
    ("error", "refusal", "words", "calls"),
    [
        (HUNG, RetriesExhausted, "Prefill nodes failed 3 times", MAX_NODE_FAILURES),
        (FULL, Overloaded, "The prefill nodes' queues are full", 1),
        (DRAINING, Unavailable, "None will come", 1),
    ],
)
async def test_it_gives_up_in_the_terms_of_the_job(error, refusal, words, calls):
    job = OneLeg(a=error)
    with pytest.raises(refusal, match=words):
        await job.results()
    assert len(job.call_ids) == calls
