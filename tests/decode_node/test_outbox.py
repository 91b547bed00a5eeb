from types import SimpleNamespace

import pytest

from decode_node.step import outbox


@pytest.mark.parametrize(("step_ms", "gap_ms"), [(3, 18), (8, 16), (13, 13), (24, 24), (60, 60)])
def test_tokens_leave_after_the_last_step_that_ends_within_20_ms(monkeypatch, step_ms, gap_ms):
    clock = SimpleNamespace(ms=0, monotonic=lambda: clock.ms / 1000)
    monkeypatch.setattr(outbox, "time", clock)
    loop = SimpleNamespace(call_soon_threadsafe=lambda *_: None)
    box = outbox.Outbox()
    box.put(SimpleNamespace(mailbox=SimpleNamespace(loop=loop)), "first token")
    box.flush()
    box.step_seconds = step_ms / 1000
    clock.ms = step_ms
    while not box.is_due():
        clock.ms += step_ms
    assert clock.ms == gap_ms
