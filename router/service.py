"""What both fronts call: checks a request, and streams its answer as text."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass

from kvrelay.internal.keys import Keys
from kvrelay.v1.decode_pb2 import Sampling
from router.admission import Admission
from router.errors import ContextExceeded, NotFound, ShuttingDown
from router.mesh.candidate import Rules
from router.mesh.dispatch import Dispatch
from router.mesh.registry import Registry
from router.metrics import Metrics
from router.model import Model
from router.report import Report
from router.request import Arrival, Chat, Options, Prompt, ValidRequest
from router.settings import RouterSettings
from router.text.output import Delta, Output

# Nodes sample in float32, where a smaller temperature overflows and a smaller top_p becomes 0.
_TINY = 1e-6


@dataclass(frozen=True)
class Generation:
    """One request's answer. No node hears of it until `deltas` is read."""

    request: ValidRequest
    _dispatch: Dispatch
    _output: Output
    _report: Report

    @property
    def headers(self) -> dict[str, str]:
        headers = self.request.arrival.headers
        if route := self._dispatch.first_route:
            predicted = self._dispatch.predicted_ttft_seconds
            headers["x-kvrelay-decode"] = route.decode.node.address
            headers["x-kvrelay-prefill"] = route.prefill_name
            headers["x-kvrelay-predicted-ttft-ms"] = f"{predicted * 1000:.0f}"
        return headers

    @property
    def prompt_tokens(self) -> int:
        return len(self.request.prompt_token_ids)

    @property
    def cached_tokens(self) -> int:
        return self._dispatch.cached_tokens

    @property
    def completion_tokens(self) -> int:
        return self._output.token_count

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """One per message from the decode node. Close it, and the nodes let go of the request."""
        with self._report.open() as traceparent:
            async with aclosing(self._dispatch.tokens(traceparent)) as messages:
                async for tokens in messages:
                    self._report.add(delta := self._output.push(tokens))
                    if delta.finish_reason:
                        break
                    yield delta
        # Only now, so that a slow client does not keep a node decoding past a stop string.
        yield delta


class Service:
    def __init__(self, model: Model, registry: Registry, settings: RouterSettings) -> None:
        self.model = model
        self.registry = registry
        self.admission = Admission(settings)
        self.metrics = Metrics(model.name, registry, of_nodes=settings.node_metrics)
        self.keys = Keys(settings.api_key, "The API key is missing or wrong.")
        self._settings = settings
        self._rules = Rules(
            settings.disaggregate, settings.policy, settings.max_stall_ms / 1000, settings.ttft_slo
        )

    def admit(self) -> AbstractContextManager[Callable[[int], None]]:
        """A request stays in this block from its first byte to its answer's last."""
        if self.registry.draining:
            raise ShuttingDown
        return self.admission.admit()

    def context_limit(self) -> int | None:
        """The model's own limit stands in while there is no decode node."""
        served = self.registry.longest_sequence() or self.model.max_positions
        return min(filter(None, [served, self._settings.max_model_len]), default=None)

    async def accept(self, arrival: Arrival, prompt: Prompt, options: Options) -> Generation:
        model = self.model
        if options.model not in ("", model.name):
            raise NotFound(
                f"The model {options.model[:200]!r} is not served here. The served one is "
                f"{model.name!r}.",
                param="model",
                code="model_not_found",
            )
        token_ids = await asyncio.to_thread(model.encode, prompt, self.context_limit())
        self.registry.check_expected(1)
        request = ValidRequest(
            arrival=arrival,
            prompt_token_ids=token_ids,
            continues_prompt=not isinstance(prompt, Chat),
            sampling=_sampling(options),
            max_tokens=_fit(len(token_ids), options.max_tokens, self.context_limit() or 0),
            open_ended=options.max_tokens is None,
            stop_token_ids=frozenset() if options.ignore_eos else model.eos_token_ids,
            stop_strings=tuple(stop for stop in options.stop if stop),
            top_logprobs=options.top_logprobs,
            priority=options.priority,
            salt=arrival.salt(options.cache_salt),
        )
        dispatch = Dispatch(request, self.registry, self._rules, self.metrics.count_resumption)
        report = Report(self.metrics, request, dispatch)
        return Generation(request, dispatch, Output(model.tokenizer, request), report)


def _sampling(options: Options) -> Sampling:
    return Sampling(
        temperature=options.temperature if options.temperature >= _TINY else 0,
        top_p=max(options.top_p, _TINY),
        seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
    )


def _fit(prompt_tokens: int, max_tokens: int | None, limit: int) -> int:
    """The limit on output tokens. Nothing is truncated: what does not fit is refused."""
    output = max_tokens or max(limit - prompt_tokens, 1)
    if prompt_tokens + output > limit:
        raise ContextExceeded(
            limit,
            f"The request needs {prompt_tokens + output}: "
            f"{prompt_tokens} of prompt and {output} of output.",
            param="max_tokens" if prompt_tokens < limit else None,
        )
    return output
