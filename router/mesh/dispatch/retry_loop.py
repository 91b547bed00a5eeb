"""Makes a call to the mesh, over as many attempts as it takes.

Failover, draining and preemption are one mechanism: the job is asked for another attempt. The loop
knows nothing of what a call carries or gives.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from opentelemetry.trace import Span, SpanKind

from kvrelay.internal.telemetry import traces
from kvrelay.v1.decode_pb2 import Interruption
from router.mesh.dispatch.failures import Failures, cause_name, describe
from router.mesh.nodes.call import Interrupted
from router.mesh.nodes.expectation import Role
from router.mesh.routing.candidate import Candidate

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.1  # between looks for a node, while there is none
_ROUTINE_CAUSES = (
    Interruption.CAUSE_PREEMPTED,
    Interruption.CAUSE_DRAINING,
    Interruption.CAUSE_FULL,
)


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """One try at a job. `run` takes the call's id and its span, and yields the call's results.

    Each result counts as progress. `run` raises Interrupted if another attempt may do better.
    """

    node: Candidate  # the one that the router calls
    sources: Sequence[Candidate]  # the prefill nodes that its KV comes from, in a chain's order
    run: Callable[[str, Span], AsyncGenerator[T, None]]


class Job(Protocol[T]):
    """A call that can be made again. It remembers its own progress."""

    @property
    def role(self) -> Role:
        """The kind of node that the router calls."""

    def plan(self, failures: Failures) -> Attempt[T] | None:
        """Chooses the next attempt, or returns None if no node can take it now.

        No other task runs before the attempt starts, so the next choice sees what this one books.
        """

    def check_worth_waiting(self, failures: Failures) -> None:
        """Is called while there is no attempt to make. Raises the client's error to give up."""


async def run_with_retries(
    job: Job[T], request_id: str, traceparent: str, count_resumption: Callable[[str], None]
) -> AsyncGenerator[T, None]:
    """Yields the results of all attempts, until one ends well. Closing it closes the attempt."""
    failures = Failures(job.role)
    while True:
        attempt = await _wait_for_attempt(job, failures)
        # A status may still list the last attempt, which must not cancel this one's booking.
        call_id = f"{request_id}.{failures.num_attempts}" if failures.num_attempts else request_id
        progressed = False
        try:
            with traces.span("attempt", SpanKind.CLIENT, traceparent) as span:
                span.set_attribute(f"kvrelay.{job.role}", attempt.node.address)
                if attempt.sources:
                    span.set_attribute("kvrelay.prefill", attempt.sources[-1].address)
                async with aclosing(attempt.run(call_id, span)) as results:
                    async for result in results:
                        progressed = True
                        yield result
            return
        except Interrupted as stop:
            _log(request_id, job.role, attempt, stop.interruption)
            pause = failures.record(attempt.node, attempt.sources, stop, progressed=progressed)
            count_resumption(cause_name(stop.interruption))
        await asyncio.sleep(pause)


async def _wait_for_attempt(job: Job[T], failures: Failures) -> Attempt[T]:
    while True:
        attempt = job.plan(failures)
        if attempt is not None:
            return attempt
        failures.reopen_full_nodes()
        job.check_worth_waiting(failures)
        await asyncio.sleep(_POLL_SECONDS)


def _log(request_id: str, role: Role, attempt: Attempt[T], interruption: Interruption) -> None:
    fields = {"request_id": request_id, role: attempt.node.address}
    where = f"%({role})s"
    if role == "decode":
        fields["prefill"] = ",".join(source.address for source in attempt.sources) or "local"
        where += ", prefill %(prefill)s"
    fields["cause"] = describe(interruption)
    level = logging.DEBUG if interruption.cause in _ROUTINE_CAUSES else logging.WARNING
    logger.log(level, f"Request %(request_id)s on {where}: %(cause)s", fields)
