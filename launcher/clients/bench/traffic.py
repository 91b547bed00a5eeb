"""Sends the planned requests on time, and times their answers."""

import asyncio
import time
from collections.abc import Callable, Sequence

from launcher.clients.api import Api, Json, RequestFailed
from launcher.clients.bench.outcome import Outcome
from launcher.clients.bench.workload import Planned


class Traffic:
    def __init__(self, api: Api, options: Json, on_end: Callable[[Outcome], None]) -> None:
        """`options` goes into every request."""
        self._api = api
        self._options = options
        self._on_end = on_end
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    async def send(self, requests: Sequence[Planned]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for request in requests:
                await asyncio.sleep(request.due_seconds - self.seconds)
                tasks.create_task(self._send(request))

    async def _send(self, request: Planned) -> None:
        outcome = Outcome(kind=request.kind, sent=self.seconds)
        body = self._options | {"messages": [{"role": "user", "content": request.prompt}]}
        usage: Json = {}
        try:
            async for chunk in self._api.chat(body):
                if chunk.has_token:
                    outcome.arrivals.append(self.seconds)
                usage = chunk.usage or usage
            outcome.arrivals = outcome.arrivals or [self.seconds]  # one token, without text
        except RequestFailed as error:
            outcome.error = str(error)
            outcome.status = error.status
        outcome.prompt_tokens = usage.get("prompt_tokens") or 0
        outcome.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        outcome.output_tokens = usage.get("completion_tokens") or len(outcome.arrivals)
        self._on_end(outcome)
