"""Log lines that say which process wrote them, since those of `serve` share a terminal.

A message whose arguments are one mapping, as in `log.info("%(a)s", {"a": 1})`, has those as fields
of their own in JSON.
"""

import datetime
import json
import logging
import os
import re
import traceback
from collections.abc import Mapping
from typing import Any

from kvrelay.internal.settings import CommonSettings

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
        """Keeps to one line, so that outside text can neither forge a line nor drive a terminal."""
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _message(record))

    def formatException(self, info: Any) -> str:
        """Leaves out the exception's own text, which may quote a prompt."""
        kind, error, trace = info
        causes = [
            *getattr(error, "exceptions", ()),
            *filter(None, [getattr(error, "__cause__", None)]),
        ]
        before = [self.formatException((type(c), c, c.__traceback__)) for c in causes]
        own = "".join(["Traceback:\n", *traceback.format_tb(trace), getattr(kind, "__name__", "")])
        return "\n".join([*before, own])


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": _message(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        fields = record.args if isinstance(record.args, Mapping) else {}
        return json.dumps(entry | {k: v for k, v in fields.items() if k not in entry}, default=str)


def _message(record: logging.LogRecord) -> str:
    message = record.getMessage().rstrip()
    # asyncio's further lines quote the exception.
    return message.partition("\n")[0] if record.name == "asyncio" else message


def log_as(process: str, settings: CommonSettings) -> None:
    """Sends kvrelay's own progress, and only warnings from libraries, to stderr."""
    as_json = settings.log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter((_JsonFormatter if as_json else _Formatter)(process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in _OWN_PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level.upper())
    logging.getLogger("huggingface_hub").propagate = False  # it prints its warnings itself
    if as_json:  # these would write lines of their own kind
        logging.captureWarnings(True)
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_VERBOSITY="error")
