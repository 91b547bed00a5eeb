"""The clients' entry points. Each imports late, so that nodes and `--help` do not pay for it."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.clients.settings import BenchSettings, ChatSettings, DocumentSettings, StatusSettings


def run_status(settings: StatusSettings) -> None:
    """Show a mesh's nodes, queues, KV use, cache hits and times to first token."""
    from launcher.clients.status import run

    with _interruptible():
        run(settings)


def run_chat(settings: ChatSettings) -> None:
    """Chat with a server, or ask it one question: kvrelay chat [URL] 'Why is the sky blue?'"""
    from launcher.clients.chat import run

    with _interruptible():
        run(settings)


def run_warm(settings: DocumentSettings) -> None:
    """Compute documents now, so that questions on them start at once."""
    from launcher.clients.warm import run

    with _interruptible():
        run(settings)


def run_bench(settings: BenchSettings) -> None:
    """Load any OpenAI-compatible server, and report its latencies and goodput."""
    from launcher.clients.bench.run import run

    with _interruptible():
        run(settings)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Makes a signal unwind the command, so that it leaves the terminal as it found it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
