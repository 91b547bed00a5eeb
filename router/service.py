"""What every front calls: checks a request, and sets up its answer."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace

from kvrelay.internal.net.keys import AcceptedKeys
from router.answers.generation import Choice, Generation
from router.answers.output import OutputProcessor
from router.errors import InvalidRequest, ShuttingDown
from router.mesh.dispatch.dispatch import Dispatch
from router.mesh.dispatch.route_finder import RouteFinder
from router.mesh.nodes.registry import Registry
from router.mesh.routing.candidate import Rules
from router.model.preprocessing import as_choice, checked_grammar, prompt_tail, validate
from router.model.served_model import Model
from router.requests.admission import Admission
from router.requests.chat import Chat
from router.requests.options import Options
from router.requests.request import Arrival, Prompt, ValidRequest
from router.settings import RouterSettings
from router.telemetry.metrics import Metrics
from router.telemetry.report import Report

MAX_CHOICES = 1024  # prompts times n

# Threads of their own, so that slow grammars never keep a plain prompt from being tokenised.
_GRAMMAR_THREADS = ThreadPoolExecutor(2, "grammar")


class Service:
    def __init__(self, model: Model, registry: Registry, settings: RouterSettings) -> None:
        self.model = model
        self.registry = registry
        self.admission = Admission(settings)
        self.metrics = Metrics(model.name, registry, of_nodes=settings.node_metrics)
        self.keys = AcceptedKeys(settings.api_key, "The API key is missing or wrong.")
        self._settings = settings
        rules = Rules(
            settings.disaggregate, settings.policy, settings.max_stall_ms / 1000, settings.ttft_slo
        )
        self._routes = RouteFinder(registry, rules)

    def admit(self) -> AbstractContextManager[Callable[[int], None]]:
        """Returns the block that a request stays in, from its first byte to its answer's last."""
        if self.registry.draining:
            raise ShuttingDown
        return self.admission.admit()

    def context_limit(self) -> int | None:
        """Returns the most tokens in a sequence. With no decode node, it is the model's own."""
        served = self.registry.longest_sequence() or self.model.max_positions
        return min(filter(None, [served, self._settings.max_model_len]), default=None)

    async def tokenize(
        self, name: str, prompt: Prompt, add_special_tokens: bool | None = None
    ) -> list[int]:
        """Returns the prompt's token ids. It needs no node, and they need not fit the context."""
        self.model.check_name(name)
        return await asyncio.to_thread(self.model.encode, prompt, None, add_special_tokens)

    async def detokenize(self, name: str, token_ids: list[int]) -> str:
        self.model.check_name(name)
        self.model.check_token_ids(token_ids, "tokens")
        return await asyncio.to_thread(self.model.tokenizer.decode, token_ids)

    async def accept(
        self, arrival: Arrival, prompts: Sequence[Prompt], options: Options
    ) -> Generation:
        """Checks and tokenises a request, and returns its answer, which starts when it is read.

        A chat is always the only prompt.
        """
        self.model.check_name(options.model)
        max_choices = min(MAX_CHOICES, self._settings.max_concurrent_requests)
        if len(prompts) * options.n > max_choices:
            raise InvalidRequest(f"Prompts times n must be at most {max_choices}.", param="n")
        requests = await self._validate(arrival, prompts, options)
        self.registry.check_expected(1)
        choices: list[Choice] = []
        for prompt, request in zip(prompts, requests, strict=True):
            for choice in range(options.n):
                index = len(choices)
                choices.append(self._choice(prompt, as_choice(request, choice, index), index))
        return Generation(choices, self.model.tokenizer, self.admission)

    async def _validate(
        self, arrival: Arrival, prompts: Sequence[Prompt], options: Options
    ) -> list[ValidRequest]:
        """Returns each prompt's first choice. The slow parts run in threads."""
        limit = self.context_limit()
        if limit is None:
            self.registry.check_serving()
        model = self.model
        first = prompts[0]
        requests = await asyncio.to_thread(
            lambda: [validate(model, arrival, each, options, limit or 0) for each in prompts]
        )
        tools = first.tool_use() if isinstance(first, Chat) else None
        if not (options.structured_outputs or (tools and tools.enforced)):
            return requests
        loop = asyncio.get_running_loop()
        grammar = await loop.run_in_executor(
            _GRAMMAR_THREADS, checked_grammar, model, first, requests[0]
        )
        return [replace(request, grammar=grammar) for request in requests]

    def _choice(self, prompt: Prompt, request: ValidRequest, index: int) -> Choice:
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
