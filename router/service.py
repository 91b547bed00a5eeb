"""What every front calls: checks a request, and sets up its answer."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from kvrelay.internal.net.keys import AcceptedKeys
from router.answers.generation import Choice, Generation
from router.answers.output import OutputProcessor
from router.errors import ShuttingDown
from router.mesh.dispatch.dispatch import Dispatch
from router.mesh.dispatch.route_finder import RouteFinder
from router.mesh.nodes.registry import Registry
from router.mesh.routing.candidate import Rules
from router.model.preparation import Reader, prepare, with_grammar
from router.model.preprocessing import as_choice, prompt_tail
from router.model.served_model import Model
from router.requests.admission import Admission, Ticket
from router.requests.chat import Chat
from router.requests.request import Arrival, ValidRequest
from router.settings import RouterSettings
from router.telemetry.metrics import Metrics
from router.telemetry.report import Report
from router.work.workers import HELPER_BYTES, Workers

MAX_CHOICES = 1024  # prompts times n


class Service:
    def __init__(
        self, model: Model, registry: Registry, settings: RouterSettings, workers: Workers
    ) -> None:
        self.workers = workers
        self.model = model
        self.registry = registry
        self.admission = Admission(settings, registry.clock)
        self.metrics = Metrics(model.name, registry, of_nodes=settings.node_metrics)
        self.keys = AcceptedKeys(settings.api_key, "The API key is missing or wrong.")
        self._settings = settings
        rules = Rules(
            settings.disaggregate,
            settings.policy,
            settings.max_stall_ms / 1000,
            settings.ttft_slo,
            settings.max_prefill_chain,
        )
        self._routes = RouteFinder(registry, rules)

    def admit(self, arrival: Arrival) -> AbstractContextManager[Ticket]:
        """Returns the block that a request stays in, from its first byte to its answer's last."""
        if self.registry.draining:
            raise ShuttingDown
        return self.admission.admit(arrival)

    def context_limit(self) -> int | None:
        """Returns the most tokens in a sequence. With no decode node, it is the model's own."""
        served = self.registry.longest_sequence() or self.model.max_positions
        return min(filter(None, [served, self._settings.max_model_len]), default=None)

    async def compute(self, ticket: Ticket, size: int, write: Callable[[Model], bytes]) -> bytes:
        """Returns the reply to a request that needs no node. `write` must pickle."""
        reply = await self.workers.run(ticket.key, size, write)
        ticket.check_reply(len(reply))
        return reply

    async def accept(self, ticket: Ticket, size: int, read: Reader) -> Generation:
        """Prepares a request of `size` bytes, and returns its answer, which starts when read."""
        limit = self.context_limit()
        if limit is None:
            self.registry.check_serving()
        job = partial(
            prepare,
            read=read,
            arrival=ticket.arrival,
            limit=limit or 0,
            max_choices=min(MAX_CHOICES, self._settings.max_concurrent_requests),
            large=size >= HELPER_BYTES,
        )
        prepared = await self.workers.run(ticket.key, size, job)
        if prepared.lacks_grammar:
            compile_grammar = partial(with_grammar, self.model, prepared)
            prepared = await self.workers.grammars.run(ticket.key, compile_grammar)
        self.registry.check_expected(1)
        choices: list[Choice] = []
        for request in prepared.requests:
            for choice in range(request.options.n):
                index = len(choices)
                if index:
                    await asyncio.sleep(0)  # a choice's parser takes long to set up for many tools
                derived = as_choice(request, choice, index)
                choices.append(self._choice(prepared.chat, derived, index))
        return Generation(choices, self.model.tokenizer, ticket)

    def _choice(self, prompt: Chat | None, request: ValidRequest, index: int) -> Choice:
        model = self.model
        parser = None
        if isinstance(prompt, Chat):
            constrained = bool(request.options.structured_outputs)
            tail = prompt_tail(model, request)
            parser = model.dialect.parser(tail, prompt.tool_use(), constrained=constrained)
        markers = model.dialect.marker_ids if parser else frozenset()
        output = OutputProcessor(model.tokenizer, request, index, parser, markers)
        dispatch = Dispatch(request, self._routes, self.metrics.count_resumption)
        report = Report(self.metrics, request, dispatch.first_token)
        return Choice(request, dispatch, output, report)
