"""Ends a node whose mapped weights are overwritten, which would otherwise answer with garbage."""

import logging
import os
import threading
import time

from engine.weights.disk_cache import changed_files

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.05


def exit_when_weights_change() -> None:
    """Starts a thread that watches every file which this process maps from the weight cache.

    It exits without a drain, since every further token would be wrong. The routers resume the
    streams elsewhere, and the next start builds the file again.
    """

    def watch() -> None:
        while not (changed := changed_files()):
            time.sleep(_LOOK_SECONDS)
        log.error("%s was written to while its weights were in use, so this node ends.", changed[0])
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
