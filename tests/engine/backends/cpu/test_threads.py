"""The pool's lending of cores, and what a step costs besides arithmetic."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from engine.backends.cpu.threads import start_pool
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.models import record_model
from kvrelay.internal.errors import SetupError
from tests.engine.harness import BUILDS, blank_kv, make_backend
from tests.support.models.checkpoints import TINY
from tests.support.waiting import wait_for

_, PROGRAM = record_model(TINY | {"model_type": "llama", "vocab_size": 500})


class Node:
    def __init__(self, own, others, marks):
        self.pool = start_pool(own, others, marks, pin=False)
        self.backend = make_backend(BUILDS[0], PROGRAM, pool=self.pool)
        self.workspace = self.backend.workspace(Capacity(256, 256, 1, 1))
        self.kv = blank_kv(PROGRAM, 8)

    def step(self, rows=200):
        batch = Batch([Entry(range(rows), 0, range(8), SamplingParams())])
        run_whole(self.backend, self.workspace, batch, self.kv)
        return self.workspace.view(PROGRAM.output).clone()


@pytest.fixture
def marks(tmp_path):
    (tmp_path / "marks").touch()
    return str(tmp_path / "marks")


def test_an_idle_node_lends_its_cores_and_takes_them_back_in_one_step(marks):
    a, b = Node([0], [1, 2], marks), Node([1, 2], [0], marks)
    a.step()
    assert a.pool.width() == 3
    b.step()
    assert (a.pool.width(), b.pool.width()) == (1, 2)
    b.pool.rest()
    assert a.pool.width() == 3


def test_a_node_that_is_given_other_cores_marks_those_and_computes_the_same(marks):
    a, b = Node([0, 1], [2], marks), Node([0, 1], [2], marks)
    expected = a.step()
    a.pool.assign([2])
    assert torch.equal(a.step(), expected)
    assert b.pool.width() == 2
    b.step()
    assert a.pool.width() == 1


def test_marks_without_a_version_are_obeyed_and_those_of_another_are_refused(tmp_path):
    path = tmp_path / "core-marks"
    held_for_an_hour = (int(1000 * (time.monotonic() + 3600)) << 24 | 1).to_bytes(8, "little")
    path.write_bytes(held_for_an_hour.ljust(8192 * 64, b"\0"))  # as release 0.1.0 holds CPU 0
    assert start_pool([1], [0, 2], str(path), pin=False).width() == 2
    assert path.read_bytes()[:12] == held_for_an_hour + b"\1\0\0\0"

    later = bytes(8) + b"\2\0\0\0"
    path.write_bytes(later)
    with pytest.raises(SetupError, match=r"format version 2, .* reads version 1"):
        start_pool([1], [0], str(path), pin=False)
    assert path.read_bytes() == later


def test_a_killed_node_strands_no_core(marks):
    script = (
        f"from {__name__} import Node\nnode = Node([1], [], {marks!r})\nwhile True: node.step()"
    )
    pool = start_pool([0], [1], marks, pin=False)
    with subprocess.Popen([sys.executable, "-c", script]) as other:
        while pool.width() == 2:
            assert other.poll() is None
            time.sleep(0.01)
        other.kill()
    time.sleep(0.5)
    assert pool.width() == 2


def test_results_do_not_change_while_cores_come_and_go(marks):
    a, b = Node([0], [1, 2, 3], marks), Node([1, 2, 3], [0], marks)
    expected, done = a.step(), threading.Event()

    def come_and_go():
        while not done.wait(0.001):
            b.step(20)
            b.pool.rest()

    other = threading.Thread(target=come_and_go)
    other.start()
    try:
        assert all(torch.equal(a.step(), expected) for _ in range(200))
    finally:
        done.set()
        other.join()


def test_workers_are_pinned():
    cpus = sorted(os.sched_getaffinity(0))
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208 (only the names are wanted)
    pool = start_pool([cpus[0], cpus[-1]])
    (worker,) = set(os.listdir("/proc/self/task")) - before  # noqa: PTH208
    wait_for(lambda: os.sched_getaffinity(int(worker)) == {cpus[-1]})  # it pins itself once it runs
    assert pool.width() == 2


COUNTING_ALLOCATOR = """
#include <cstdlib>
#include <new>
extern "C" { long allocations = 0; }
void* operator new(std::size_t size) { allocations++; return std::malloc(size); }
void* operator new(std::size_t size, std::align_val_t to) {
  allocations++;
  return std::aligned_alloc(std::size_t(to), (size + std::size_t(to)) & -std::size_t(to));
}
"""
COUNT_ALLOCATIONS = f"""
import ctypes, sys
from {__name__} import *
count = ctypes.c_long.in_dll(ctypes.CDLL(sys.argv[1]), "allocations")
node = Node([0, 1], [], None)
start = count.value
node.backend.workspace(Capacity(1, 1, 1, 1))
assert count.value > start, "the counter does not see the library"
for rows in (1, 256, 2, 77):
    node.workspace.load(Batch([Entry(range(rows), 0, range(8), SamplingParams(1, 0.5))]), node.kv)
    start = count.value
    node.workspace.run(range(len(PROGRAM.instructions)), range(rows), range(PROGRAM.kv_heads))
    assert count.value == start, rows
"""


def test_a_step_of_any_length_allocates_nothing(tmp_path):
    library = tmp_path / "counter.so"
    compile = ["c++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(compile, input=COUNTING_ALLOCATOR, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(library)}
    subprocess.run([sys.executable, "-c", COUNT_ALLOCATIONS, library], env=environment, check=True)


def test_progress_counts_the_tiles_inside_a_step():
    node = Node([0], [], None)
    before = node.pool.progress()
    node.step()
    assert node.pool.progress() - before > len(PROGRAM.instructions)


def test_a_pool_starts_though_the_disk_has_no_room_for_its_marks(caplog):
    start_pool([0], [1], "/dev/full", pin=False)
    assert "There is no room for /dev/full" in caplog.text
