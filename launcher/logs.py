"""Log lines that say which process wrote them, since those of `serve` share a terminal."""

import logging
import re
import traceback
from typing import Any

_OWN_PACKAGES = ("kvrelay", "engine", "prefill_node", "decode_node", "router", "launcher")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(datefmt="%H:%M:%S")
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, self.datefmt)
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{time} {self._process:<13} {level}{super().format(record)}"

    def formatMessage(self, record: logging.LogRecord) -> str:
        """One line, so that text from elsewhere can neither forge a line nor drive a terminal."""
        message = record.message.rstrip()
        if record.name == "asyncio":  # its further lines quote the exception
            message = message.partition("\n")[0]
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message)

    def formatException(self, info: Any) -> str:
        """Without the exception's own text, which may quote a prompt."""
        kind, error, trace = info
        causes = [
            *getattr(error, "exceptions", ()),
            *filter(None, [getattr(error, "__cause__", None)]),
        ]
        before = [self.formatException((type(c), c, c.__traceback__)) for c in causes]
        own = "".join(["Traceback:\n", *traceback.format_tb(trace), getattr(kind, "__name__", "")])
        return "\n".join([*before, own])


def log_as(process: str) -> None:
    """Sends kvrelay's own progress, and only warnings from libraries, to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").propagate = False  # it prints its warnings itself
