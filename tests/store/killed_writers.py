"""Forks writers that SIGKILL themselves at seeded moments. Run it with a folder and a count.

Each writes in a folder of its own, which is full, so that it evicts too.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

from tests.store.harness import keys_of, running

OLD = keys_of(1, 2, 3, 4)
NEW = keys_of(1, 5, 6, 7)
MAX_FILES = 5


def write_and_die(folder, calls_left):
    """Dies after so many calls of the system on the writer's thread, once OLD is stored."""
    is_armed = False

    def count(frame, event, function):
        nonlocal calls_left
        is_system = event == "c_return" and function.__module__ in ("posix", "io", "_io", "fcntl")
        if is_armed and is_system and function.__name__ != "fspath":
            calls_left -= 1
            if not calls_left:
                os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(lambda *e: "writer" in threading.current_thread().name and count(*e))
    with running(folder, MAX_FILES) as store:
        store.save(OLD)
        is_armed = True
        store.save(NEW)


if __name__ == "__main__":
    for moment in random.Random(0).sample(range(1, 45), int(sys.argv[2])):
        if not (child := os.fork()):
            write_and_die(Path(sys.argv[1], str(moment)), moment)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
