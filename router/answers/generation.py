"""A request's answer: one stream of deltas, however many prompts and choices it has."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from router.answers.delta import Delta, Echo
from router.answers.echo import echo_of
from router.answers.output import Output
from router.errors import InvalidRequest
from router.mesh.dispatch.dispatch import Dispatch
from router.model.tokenizer import Tokenizer
from router.requests.admission import Admission
from router.requests.request import ValidRequest
from router.telemetry.report import Report

MAX_WHOLE_LOGPROBS = 2_000_000  # each takes some hundred bytes while the reply is written


@dataclass(frozen=True)
class Choice:
    request: ValidRequest
    dispatch: Dispatch
    output: Output
    report: Report

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """One per message from the decode node. Close it, and the nodes let go of the request."""
        with self.report.open() as traceparent:
            async with aclosing(self.dispatch.tokens(traceparent)) as messages:
                async for tokens in messages:
                    self.report.add(tokens, delta := self.output.push(tokens))
                    if delta.finish_reason:
                        break
                    yield delta
        # Only now, so that a slow client does not keep a node decoding past a stop string.
        yield delta


class Generation:
    """No node hears of it until it is read."""

    def __init__(
        self, choices: Sequence[Choice], tokenizer: Tokenizer, admission: Admission
    ) -> None:
        """The choices of one prompt stand together."""
        self.choices = choices
        self.arrival = choices[0].request.arrival
        self.options = choices[0].request.options
        self._leaders = choices[:: self.options.n]
        self._tokenizer = tokenizer
        self._admission = admission
        self.prompt_tokens = sum(len(each.request.prompt_token_ids) for each in self._leaders)

    @property
    def headers(self) -> dict[str, str]:
        headers, dispatch = self.arrival.headers, self.choices[0].dispatch
        if route := dispatch.first_route:
            headers["x-kvrelay-decode"] = route.decode.node.address
            headers["x-kvrelay-prefill"] = route.prefill_name
            headers["x-kvrelay-predicted-ttft-ms"] = f"{dispatch.predicted_ttft_seconds * 1000:.0f}"
        return headers

    @property
    def cached_tokens(self) -> int:
        return sum(each.dispatch.cached_tokens for each in self._leaders)

    @property
    def completion_tokens(self) -> int:
        return sum(each.output.token_count for each in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(each.output.reasoning_tokens for each in self.choices)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Close it, and the nodes let go of every choice. If one choice fails, all do."""
        if len(self.choices) == 1 and not self.options.echo:
            return self.choices[0].deltas()
        return self._interleaved()

    async def answers(self) -> list[Delta]:
        """Each choice's whole answer."""
        pieces: list[list[Delta]] = [[] for _ in self.choices]
        positions = 0
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                positions += len(delta.logprobs) + (len(delta.echo.logprobs) if delta.echo else 0)
                if positions * (1 + (self.options.top_logprobs or 0)) > MAX_WHOLE_LOGPROBS:
                    raise InvalidRequest(
                        f"The reply would have more than {MAX_WHOLE_LOGPROBS} logprobs. "
                        "Stream it, or ask for fewer.",
                        param="logprobs",
                    )
                pieces[delta.index].append(delta)
        return [Delta.join(each) for each in pieces]

    async def _interleaved(self) -> AsyncGenerator[Delta, None]:
        # Bounded, so that a slow client holds the nodes back as it does with one choice.
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self.choices))
        tasks: list[asyncio.Task[None]] = []

        async def relay(index: int, echo: Echo | None) -> None:
            try:
                async with aclosing(self.choices[index].deltas()) as deltas:
                    first = await anext(deltas)
                    if index % self.options.n == 0:
                        echo = await self._echo(self.choices[index])
                        # Only now, when they will find the prompt cached.
                        for other in range(index + 1, index + self.options.n):
                            leader = self.choices[index].dispatch.first_route
                            self.choices[other].dispatch.leader = leader
                            tasks.append(asyncio.create_task(relay(other, echo)))
                    first.echo = echo
                    await queue.put(first)
                    async for delta in deltas:
                        await queue.put(delta)
            except Exception as error:
                await queue.put(error)

        with self._admission.admit_more(len(self.choices) - 1):
            starts = range(0, unfinished := len(self.choices), self.options.n)
            tasks += [asyncio.create_task(relay(index, None)) for index in starts]
            try:
                while unfinished:
                    if isinstance(delta := await queue.get(), Exception):
                        raise delta
                    unfinished -= bool(delta.finish_reason)
                    yield delta
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _echo(self, choice: Choice) -> Echo | None:
        if not self.options.echo:
            return None
        logprobs = choice.dispatch.prompt_logprobs
        return await asyncio.to_thread(echo_of, self._tokenizer, choice.request, logprobs)
