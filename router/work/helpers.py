"""Runs a function in a helper process, which lives for that one call.

A thread would not do for a large request. Parsing it is a few long C calls that hold the GIL, a
thread cannot be stopped, and the allocator keeps the memory that it used.

Helpers are forked from a fork server, a copy of the router from before it began to serve. So each
starts with the model loaded, shares that memory, and holds no client's connection.
"""

import gc
import os
import pickle  # noqa: TID251 (only between the router and its own forks, over a socket pair)
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NoReturn, TypeVar

from router.errors import ApiError
from router.model.served_model import Model

T = TypeVar("T")


class HelperFailed(Exception):
    """A helper died, or met an error that is not the client's."""


class ForkServer:
    """Make it before the event loop starts. It ends when the router does."""

    def __init__(self, model: Model) -> None:
        self.socket, theirs = socket.socketpair()  # readable only once the fork server has died
        gc.freeze()  # a collection would write to every object, and so copy every page
        if os.fork() == 0:
            self.socket.close()
            _run_and_exit(lambda: _serve_forks(theirs, model))
        theirs.close()


class HelperCall(Generic[T]):
    """One call of `function(model)`. The function and its result must pickle."""

    def __init__(self, server: ForkServer, function: Callable[[Model], T]) -> None:
        self._function = function
        self._socket, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(server.socket, [b"."], [theirs.fileno()])

    def result(self) -> T:
        """Blocks until the helper has ended. Pickle reads 64 KiB at a time, and frees the GIL."""
        try:
            with self._socket, self._socket.makefile("rwb") as stream:
                pickle.dump(self._function, stream)
                stream.flush()
                outcome: T | Exception = pickle.load(stream)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise HelperFailed("The helper ended without a result.") from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def stop(self) -> None:
        """Makes the helper exit, and so `result` fail."""
        with suppress(OSError):  # it has ended already
            self._socket.shutdown(socket.SHUT_WR)


def _serve_forks(router: socket.socket, model: Model) -> None:
    # A signal to the whole group must leave the router its helpers while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while True:
        _, descriptors, _, _ = socket.recv_fds(router, 1, 1)
        if not descriptors:
            return
        # If there is no process to be had, that one call fails.
        with socket.socket(fileno=descriptors[0]) as call, suppress(OSError):
            if os.fork() == 0:
                router.close()
                _run_and_exit(lambda: _answer(call, model))


def _answer(call: socket.socket, model: Model) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a grammar's trial needs its exit status
    stream = call.makefile("rwb")
    function = pickle.load(stream)
    # The router sends nothing more, so this read returns when it stops the call, or dies.
    threading.Thread(target=_run_and_exit, args=[lambda: call.recv(1)]).start()
    try:
        outcome = function(model)
    except ApiError as error:
        outcome = error
    except Exception:
        outcome = HelperFailed(traceback.format_exc())
    pickle.dump(outcome, stream)
    stream.flush()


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
