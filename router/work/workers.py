"""Where a request's work runs, and when. Its size decides, before anything is parsed."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Collection, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from kvrelay.internal.errors import SetupError
from router.model.served_model import Model
from router.settings import RouterSettings
from router.work.helpers import ForkServer, HelperCall, Models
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
        self, key: str, server: ForkServer, function: Callable[[Models], T]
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

    async def stream(
        self,
        key: str,
        server: ForkServer | None,
        function: Callable[[Models], Generator[T, None, None]],
    ) -> AsyncGenerator[T, None]:
        """Yields the items of a generator that runs in a process, and keeps a seat until its end.

        Without a server it runs in threads, and gets no models. No item may be None.
        """
        await self._turns.acquire(key)
        with ExitStack() as cleanup:
            cleanup.callback(self._turns.release, key)
            if server:
                call = HelperCall(server, function)
                cleanup.callback(call.stop)
                items = call.items()
            else:
                items = function({})
            while True:
                step: Future[T | None] = self._threads.submit(next, items, None)
                try:
                    item = await asyncio.wrap_future(step)
                    if item is None:
                        return
                    yield item
                except BaseException:  # a generator cannot be closed while a thread is in it
                    step.add_done_callback(lambda _: items.close())
                    raise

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

    def __init__(
        self, fork_server: ForkServer | None, streaming_cpus: Callable[[], set[int]]
    ) -> None:
        """Without a fork server, as when a router shares a process, all work runs in threads.

        Helpers keep off the `streaming_cpus`, where they would hold up every live stream.
        """
        self._models: Models = {}
        self._fork_server = fork_server
        self._streaming_cpus = streaming_cpus
        self._small = Lane("small", 4)
        self._medium = Lane("medium", 4)
        self._large = Lane("large", 2)
        # Most of these wait for the nodes to take their next piece, which can go on for hours.
        self._small_recordings = Lane("small recording", 8)
        self._large_recordings = Lane("large recording", 16)
        self.grammars = Lane("grammar", 3)  # a small one too can take seconds, without the GIL
        self.replies = Lane("reply", 2)  # with logprobs, or with the prompt in them

    async def run(self, key: str, size: int, function: Callable[[], T]) -> T:
        """Returns `function()`, which reads a request of `size` bytes."""
        return await self._run(key, size, partial(_without_model, function))

    async def run_on_model(
        self, key: str, size: int, model_key: str, function: Callable[[Model], T]
    ) -> T:
        """Returns `function(model)`, which reads a request of `size` bytes."""
        return await self._run(key, size, partial(_on_model, model_key, function))

    def stream(
        self, key: str, size: int, generate: Callable[[], Generator[T, None, None]]
    ) -> AsyncGenerator[T, None]:
        """Yields the items of `generate()`, which decodes a file of `size` bytes in a helper.

        The function and its items must pickle. Closing the result ends the helper.
        """
        function = partial(_without_model, generate)
        if self._fork_server:
            function = partial(_off_cpus, self._streaming_cpus(), function)
        lane = self._small_recordings if size < _LARGE_BYTES else self._large_recordings
        return lane.stream(key, self._fork_server, function)

    def add(self, model_key: str, model: Model) -> None:
        """Takes a model that the fork server has already."""
        self._models[model_key] = model

    async def load(self, model_key: str, settings: RouterSettings) -> Model:
        """Reads a model's files, here and in the fork server, unless that has been done."""
        if model_key not in self._models:
            fingerprints = await self._change_models(partial(_load, model_key, settings))
            if len(fingerprints) > 1:
                raise SetupError(f"The files of {settings.model_name} changed as they were read.")
        return self._models[model_key]

    async def keep_only(self, model_keys: Collection[str]) -> None:
        if unused := self._models.keys() - model_keys:
            await self._change_models(partial(_forget, unused))

    async def _change_models(self, change: Callable[[Models], T]) -> set[T]:
        """Makes a change to the router's models, and to the fork server's. Returns the results."""
        results = {await asyncio.to_thread(change, self._models)}
        if self._fork_server:
            call = HelperCall(self._fork_server, change, forks=False)
            results.add(await asyncio.to_thread(call.result))
        return results

    async def _run(self, key: str, size: int, function: Callable[[Models], T]) -> T:
        if size < HELPER_BYTES:
            return await self._small.run(key, partial(function, self._models))
        lane = self._medium if size < _LARGE_BYTES else self._large
        if self._fork_server is None:
            return await lane.run(key, partial(function, self._models))
        moved = partial(_off_cpus, self._streaming_cpus(), function)
        return await lane.run_in_helper(key, self._fork_server, moved)


def _off_cpus(cpus: set[int], function: Callable[[Models], T], models: Models) -> T:
    """Moves this helper to its other CPUs, if it has any, and calls the function."""
    if others := os.sched_getaffinity(0) - cpus:
        os.sched_setaffinity(0, others)
    return function(models)


def _without_model(function: Callable[[], T], models: Models) -> T:
    return function()


def _on_model(model_key: str, function: Callable[[Model], T], models: Models) -> T:
    return function(models[model_key])


def _load(model_key: str, settings: RouterSettings, models: Models) -> bytes:
    models[model_key] = Model.load(settings)
    return models[model_key].fingerprint.SerializeToString()


def _forget(model_keys: Collection[str], models: Models) -> None:
    for key in model_keys:
        models.pop(key, None)
