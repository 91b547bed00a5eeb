"""When a compute thread publishes its state."""

from types import SimpleNamespace

import pytest

from kvrelay.internal.node import snapshot


@pytest.fixture
def node(monkeypatch):
    def take():
        node.now += node.snapshot_seconds
        return node.progress

    node = SimpleNamespace(now=0.0, snapshot_seconds=0.0, version=0, progress=0)
    monkeypatch.setattr(snapshot, "time", SimpleNamespace(monotonic=lambda: node.now))
    node.publisher = snapshot.Publisher(take, lambda: node.version)
    return node


def step(node, seconds):
    node.now += seconds
    node.progress += 1
    node.publisher.publish_if_stale()
    return node.publisher.latest


def test_a_new_version_is_published_at_once_and_progress_now_and_then(node):
    assert [step(node, 0.04) for _ in range(4)] == [0, 0, 3, 3]
    node.version += 1
    assert step(node, 0) == 5


def test_a_costly_snapshot_is_refreshed_less_often(node):
    node.snapshot_seconds = 0.002
    node.publisher.publish()
    assert [step(node, 0.08) for _ in range(3)] == [0, 0, 3]
