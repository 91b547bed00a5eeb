"""Log lines that say which process wrote them, since those of `serve` share a terminal."""

import logging

_OWN_PACKAGES = ("kvrelay", "engine", "prefill_node", "decode_node", "router", "launcher")


class _Formatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(datefmt="%H:%M:%S")
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, self.datefmt)
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{time} {self._process:<13} {level}{super().format(record)}"


def log_as(process: str) -> None:
    """Sends kvrelay's own progress, and only warnings from libraries, to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").propagate = False  # it prints its warnings itself
