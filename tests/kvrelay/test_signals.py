"""What a SIGHUP means."""

import os
import signal
import time

import pytest

from kvrelay.internal.host.signals import Hangups


@pytest.fixture
def stops():
    """Yields the list of the SIGTERMs that this process gets."""
    received = []
    hangup = signal.getsignal(signal.SIGHUP)
    terminate = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, terminate)
    signal.signal(signal.SIGHUP, hangup)


@pytest.mark.parametrize(("closed_for", "reloads"), [(None, True), (0.1, False), (60, True)])
def test_only_the_hangup_of_a_closing_terminal_stops(monkeypatch, stops, closed_for, reloads):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    hangups = Hangups()
    if closed_for:
        later = time.monotonic() + closed_for
        monkeypatch.setattr(os, "isatty", lambda _: False)
        monkeypatch.setattr(time, "monotonic", lambda: later)
    assert not hangups.take()
    signal.raise_signal(signal.SIGHUP)
    assert (hangups.take(), not stops) == (reloads, reloads)
