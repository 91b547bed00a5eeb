"""Where a request's work runs, and when. Its size decides, before anything is parsed."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from router.model.served_model import Model
from router.work.helpers import ForkServer, HelperCall
from router.work.turns import Turns

T = TypeVar("T")

HELPER_BYTES = 64 << 10  # a smaller body holds the GIL for milliseconds, which is less than a fork
_LARGE_BYTES = 1 << 20  # a larger one can take some hundred MB to parse


class Lane:
    """A few threads, at which keys take turns. Work that is cancelled while it waits never runs."""

    def __init__(self, name: str, seats: int) -> None:
        self._turns = Turns(seats)
        self._threads = ThreadPoolExecutor(seats, name)

    async def run(self, key: str, function: Callable[[], T]) -> T:
        await self._turns.acquire(key)
        return await self._run_in_turn(key, function)

    async def run_in_helper(
        self, key: str, server: ForkServer, function: Callable[[Model], T]
    ) -> T:
        """Runs the function in a process, which ends at once if this is cancelled."""
        await self._turns.acquire(key)
        try:
            call = HelperCall(server, function)
        except OSError:
            self._turns.release(key)
            raise
        try:
            return await self._run_in_turn(key, call.result)
        finally:
            call.stop()

    async def _run_in_turn(self, key: str, function: Callable[[], T]) -> T:
        """Runs the function, and ends the turn when it returns, even if nobody waits any more."""

        def end_turn(done: asyncio.Future[T]) -> None:
            done.exception()  # or asyncio would log it as never retrieved
            self._turns.release(key)

        running = asyncio.get_running_loop().run_in_executor(self._threads, function)
        running.add_done_callback(end_turn)
        return await asyncio.shield(running)


class Workers:
    """A lane for each kind of work, so that quick work never waits behind slow work."""

    def __init__(self, model: Model, fork_server: ForkServer | None) -> None:
        """Without a fork server, as when a router shares a process, all work runs in threads."""
        self._model = model
        self._fork_server = fork_server
        self._small = Lane("small", 4)
        self._medium = Lane("medium", 4)
        self._large = Lane("large", 2)
        self.grammars = Lane("grammar", 3)  # a small one too can take seconds, without the GIL
        self.replies = Lane("reply", 2)  # with logprobs, or with the prompt in them

    async def run(self, key: str, size: int, function: Callable[[Model], T]) -> T:
        """Returns `function(model)`, which reads a request of `size` bytes."""
        if size < HELPER_BYTES:
            return await self._small.run(key, partial(function, self._model))
        lane = self._medium if size < _LARGE_BYTES else self._large
        if self._fork_server is None:
            return await lane.run(key, partial(function, self._model))
        return await lane.run_in_helper(key, self._fork_server, function)
