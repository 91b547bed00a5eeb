"""A request's answer: one stream of deltas, however many prompts and choices it has."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from router.answers.delta import Delta, Echo
from router.answers.echo import build_echo
from router.answers.output import OutputProcessor
from router.errors import InvalidRequest
from router.mesh.dispatch.dispatch import Dispatch
from router.model.tokenizer import Tokenizer
from router.requests.admission import Ticket
from router.requests.request import ValidRequest
from router.telemetry.report import Report

MAX_WHOLE_LOGPROBS = 2_000_000  # each takes some hundred bytes while the reply is written
# Each choice costs the router and its node a call. Many at once would pause the streams on both.
_CHOICES_AT_ONCE = 8
_PAUSE_SECONDS = 0.025


@dataclass(frozen=True)
class Choice:
    """One of the `n` answers to one prompt."""

    request: ValidRequest
    dispatch: Dispatch
    output: OutputProcessor
    report: Report

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Yields a delta for each message of the decode node. Closing it frees the nodes."""
        with self.report.open() as traceparent:
            async with aclosing(self.dispatch.tokens(traceparent)) as messages:
                async for tokens in messages:
                    delta = self.output.push(tokens)
                    self.report.add(tokens, len(delta.token_ids), delta.finish_reason)
                    if delta.finish_reason:
                        break
                    yield delta
        # Only now, so that a slow client does not keep a node decoding past a stop string.
        yield delta


class Generation:
    """All of a request's choices. No node hears of them until they are read."""

    def __init__(self, choices: Sequence[Choice], tokenizer: Tokenizer, ticket: Ticket) -> None:
        """`choices` has the `n` choices of the first prompt, then those of the next."""
        self.choices = choices
        self.arrival = choices[0].request.arrival
        self.options = choices[0].request.options
        self._leaders = choices[:: self.options.n]
        self._tokenizer = tokenizer
        self._ticket = ticket
        self.prompt_tokens = sum(len(each.request.prompt_token_ids) for each in self._leaders)

    @property
    def headers(self) -> dict[str, str]:
        headers = self.arrival.headers
        first_token = self.choices[0].dispatch.first_token
        if route := first_token.route:
            headers["x-kvrelay-decode"] = route.decode.node.address
            headers["x-kvrelay-prefill"] = route.prefill_name
            if route.chain:
                addresses = (leg.node.address for leg in route.chain)
                headers["x-kvrelay-prefill-chain"] = ",".join(addresses)
            headers["x-kvrelay-predicted-ttft-ms"] = f"{first_token.predicted_seconds * 1000:.0f}"
        return headers

    @property
    def cached_tokens(self) -> int:
        return sum(each.dispatch.first_token.cached_tokens for each in self._leaders)

    @property
    def completion_tokens(self) -> int:
        return sum(each.output.num_output_tokens for each in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(each.output.reasoning_tokens for each in self.choices)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Yields the deltas of all choices. If one fails, all do. Closing it frees the nodes."""
        if len(self.choices) == 1 and not self.options.echo:
            return self.choices[0].deltas()
        return self._interleaved()

    async def answers(self) -> list[Delta]:
        """Waits for the end, and returns each choice's whole answer."""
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
        """Runs a task for each choice, and yields their deltas as they come.

        A prompt's first choice is its leader. The others start at the leader's first token, when
        they will find the prompt cached.
        """
        # Bounded, so that a slow client holds the nodes back as it does with one choice.
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self.choices))
        tasks: list[asyncio.Task[None]] = []
        n = self.options.n

        def start(index: int, echo: Echo | None) -> None:
            tasks.append(asyncio.create_task(relay(index, echo)))

        async def start_in_turn(indices: range, echo: Echo | None) -> None:
            for count, index in enumerate(indices, 1):
                start(index, echo)
                await asyncio.sleep(0 if count % _CHOICES_AT_ONCE else _PAUSE_SECONDS)

        async def relay(index: int, echo: Echo | None) -> None:
            choice = self.choices[index]
            try:
                async with aclosing(choice.deltas()) as deltas:
                    first = await anext(deltas)
                    if index % n == 0:
                        echo = await self._echo(choice)
                        followers = range(index + 1, index + n)
                        for follower in followers:
                            self.choices[follower].dispatch.follow(choice.dispatch)
                        tasks.append(asyncio.create_task(start_in_turn(followers, echo)))
                    first.echo = echo
                    await queue.put(first)
                    async for delta in deltas:
                        await queue.put(delta)
            except Exception as error:
                await queue.put(error)

        with self._ticket.admit_more(len(self.choices) - 1):
            leaders = range(0, len(self.choices), n)
            tasks.append(asyncio.create_task(start_in_turn(leaders, None)))
            unfinished = len(self.choices)
            try:
                while unfinished:
                    item = await queue.get()
                    if isinstance(item, Exception):
                        raise item
                    if item.finish_reason:
                        unfinished -= 1
                    yield item
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _echo(self, choice: Choice) -> Echo | None:
        if not self.options.echo:
            return None
        logprobs = choice.dispatch.progress.prompt_logprobs
        return await asyncio.to_thread(build_echo, self._tokenizer, choice.request, logprobs)
