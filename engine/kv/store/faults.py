"""What has gone wrong with a store. It costs hits, and never a request."""

import logging
import threading
from pathlib import Path

log = logging.getLogger(__name__)

DELETED = "was deleted, and starts again empty"


class Faults:
    """Counts every fault, and logs each kind once. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self.count = 0
        self._folder = folder
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def note(self, what: str) -> None:
        """`what` ends the sentence "The KV store in FOLDER", and is alike for faults of a kind."""
        with self._lock:
            self.count += 1
            if what not in self._logged:
                self._logged.add(what)
                log.warning("The KV store in %s %s", self._folder, what)
