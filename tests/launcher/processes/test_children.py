import itertools
import subprocess
import sys
import time

from launcher.processes import children


def test_restarts_back_off_until_a_child_has_run_steadily(monkeypatch):
    now, starts = 0.0, []

    def spawn(stdin):
        starts.append(now)
        if len(starts) == 3:
            raise BlockingIOError  # a start that fails is tried again like any other
        (process := subprocess.Popen(["false"])).wait()
        return process

    monkeypatch.setattr(time, "monotonic", lambda: now)
    child = children.Child("node", "decode", spawn)
    while len(starts) < 9:
        child.keep_running()
        child.keep_running()  # the first has started it, so this one sees it end
        now += 0.25
    assert [b - a for a, b in itertools.pairwise(starts)] == [0.25, 0.5, 1, 2, 4, 8, 16, 16]

    now += 16
    child.keep_running()
    now += 100
    child.keep_running()
    now += 0.25
    child.keep_running()
    assert starts[-1] == now


SIGNAL_INSIDE_POLL = """
import signal, subprocess, sys
from launcher.processes import children

def after_the_lock_is_taken(frame, event, function):
    if event == "c_return" and function.__name__ == "acquire":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGTERM)

with children.Children({}, 0) as running:
    child = children.Child("node", "decode", lambda _: subprocess.Popen(["sleep", "50"]))
    running._children.append(child)
    sys.setprofile(after_the_lock_is_taken)
    while True:
        running.pause()
        child.keep_running()
print(child.process.returncode)
"""


def test_a_signal_that_lands_inside_a_poll_still_stops_everything():
    status = subprocess.check_output([sys.executable, "-c", SIGNAL_INSIDE_POLL], timeout=40)
    assert int(status) == -15
