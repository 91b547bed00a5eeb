"""Mixes reports of the prompt's progress into a stream, for `return_progress`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from kvrelay.v1.inference_pb2 import PromptProgress
from router.answers.delta import Delta
from router.answers.generation import Generation
from router.mesh.dispatch.prompt_tracker import PromptTracker

# A short prompt gets only the last report. Until the first, a failure still has an HTTP status.
REPORT_SECONDS = 0.5


def stream_items(generation: Generation) -> AsyncGenerator[Delta | PromptProgress, None]:
    """Yields what a streamed reply is made of. Closing it frees the nodes."""
    if generation.options.return_progress:
        return _with_progress(generation)
    return generation.deltas()


async def _with_progress(generation: Generation) -> AsyncGenerator[Delta | PromptProgress, None]:
    """Yields the deltas, and reports until one has said that every prompt is done."""
    # Bounded, so that a slow client still holds the nodes back.
    queue: asyncio.Queue[Delta | Exception | None] = asyncio.Queue(1)

    async def relay() -> None:
        try:
            async with aclosing(generation.deltas()) as deltas:
                async for delta in deltas:
                    await queue.put(delta)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    prompts = _prompts(generation)
    loop = asyncio.get_running_loop()
    report_at: float | None = loop.time() + REPORT_SECONDS
    relaying = asyncio.create_task(relay())
    try:
        while True:
            try:
                async with asyncio.timeout_at(report_at):
                    item = await queue.get()
            except TimeoutError:
                is_done = all(prompt.finished for prompt in prompts)
                report_at = None if is_done else loop.time() + REPORT_SECONDS
                if prompts[0].has_route:  # or else there is no prediction, nor headers to send
                    yield _report(generation)
                continue
            if isinstance(item, Exception):
                raise item
            if report_at and all(prompt.finished for prompt in prompts):
                report_at = None
                yield _report(generation)
            if item is None:
                return
            yield item
    finally:
        relaying.cancel()
        await asyncio.wait([relaying])


def _prompts(generation: Generation) -> list[PromptTracker]:
    return [choice.dispatch.prompt for choice in generation.choices[:: generation.options.n]]


def _report(generation: Generation) -> PromptProgress:
    """Sums up all of the request's prompts."""
    states = [prompt.state() for prompt in _prompts(generation)]
    return PromptProgress(
        total=sum(state.total for state in states),
        cache=sum(state.cached for state in states),
        processed=sum(state.processed for state in states),
        time_ms=round(1000 * generation.arrival.age_seconds),
        remaining_ms=round(1000 * max(state.remaining_seconds for state in states)),
    )
