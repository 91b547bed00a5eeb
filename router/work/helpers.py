"""Runs a function in a helper process, which lives for that one call.

A thread would not do for a large request. Parsing it is a few long C calls that hold the GIL, a
thread cannot be stopped, and the allocator keeps the memory that it used.

Helpers are forked from a fork server, a copy of the router from before it began to serve. So each
starts with the models loaded, shares that memory, and holds no client's connection.
"""

import gc
import os
import pickle  # noqa: TID251 (only between the router and its own forks, over a socket pair)
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from io import BufferedRWPair
from typing import Any, Generic, NoReturn, TypeVar

from kvrelay.internal.errors import SetupError
from router.errors import ApiError
from router.model.served_model import Model

T = TypeVar("T")

Models = dict[str, Model]  # by their listings' keys

_IN_A_FORK = b"."
_IN_THE_SERVER = b"!"


class HelperFailed(Exception):
    """A helper died, or met an error that is not the client's."""


class ForkServer:
    """Make it before the event loop starts. It ends when the router does."""

    def __init__(self, models: Models) -> None:
        self.socket, theirs = socket.socketpair()  # readable only once the fork server has died
        gc.freeze()  # a collection would write to every object, and so copy every page
        if os.fork() == 0:
            self.socket.close()
            _run_and_exit(lambda: _serve_forks(theirs, models))
        theirs.close()


class HelperCall(Generic[T]):
    """One call of `function(models)`. The function and its result must pickle.

    If the result is a generator, `items` reads it, and the helper runs one item ahead.
    """

    def __init__(
        self, server: ForkServer, function: Callable[[Models], T], *, forks: bool = True
    ) -> None:
        """Unless it `forks`, the call changes the models of every later helper."""
        self._function = function
        self._socket, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(
                server.socket, [_IN_A_FORK if forks else _IN_THE_SERVER], [theirs.fileno()]
            )

    def result(self) -> T:
        """Blocks until the helper has ended. Pickle reads 64 KiB at a time, and frees the GIL."""
        with closing(self.items()) as items:
            result: T = next(items)
            return result

    def items(self) -> Generator[Any, None, None]:
        """Yields what the helper sends, and blocks while it works on the next."""
        try:
            with self._socket, self._socket.makefile("rwb") as stream:
                pickle.dump(self._function, stream)
                stream.flush()
                while not isinstance(item := pickle.load(stream), Exception):
                    yield item
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise HelperFailed("The helper ended without a result.") from error
        if not isinstance(item, StopIteration):
            raise item

    def stop(self) -> None:
        """Makes the helper exit, and so `result` fail."""
        with suppress(OSError):  # it has ended already
            self._socket.shutdown(socket.SHUT_WR)


def _serve_forks(router: socket.socket, models: Models) -> None:
    # A signal to the whole group must leave the router its helpers while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while True:
        where, descriptors, _, _ = socket.recv_fds(router, 1, 1)
        if not descriptors:
            return
        # If there is no process to be had, that one call fails.
        with socket.socket(fileno=descriptors[0]) as call, suppress(OSError, EOFError):
            if where == _IN_THE_SERVER:
                with call.makefile("rwb") as stream:
                    _reply(stream, pickle.load(stream), models)
            elif os.fork() == 0:
                router.close()
                _run_and_exit(lambda: _answer(call, models))


def _answer(call: socket.socket, models: Models) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a grammar's trial needs its exit status
    stream = call.makefile("rwb")
    function = pickle.load(stream)
    # The router sends nothing more, so this read returns when it stops the call, or dies.
    threading.Thread(target=_run_and_exit, args=[lambda: call.recv(1)]).start()
    _reply(stream, function, models)


def _reply(stream: BufferedRWPair, function: Callable[[Models], object], models: Models) -> None:
    for outcome in _outcomes(function, models):
        pickle.dump(outcome, stream)
        stream.flush()


def _outcomes(function: Callable[[Models], object], models: Models) -> Iterator[object]:
    """Yields the result, or a generator's items and then StopIteration. An error is the last."""
    try:
        result = function(models)
        if isinstance(result, Generator):
            yield from result
            result = StopIteration()
        yield result
    except (ApiError, SetupError) as error:
        yield error
    except Exception:
        yield HelperFailed(traceback.format_exc())


def _run_and_exit(function: Callable[[], object]) -> NoReturn:
    """Ends a fork without unwinding into the router's code, or running its exit handlers."""
    try:
        function()
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        pass  # the router has stopped the call
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
