"""Plain text for a bug report, printed as it comes, so that a crash leaves what went before it."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from launcher.terminal import printable

_LABEL_WIDTH = 22
_LINE_WIDTH = 100


class Row(NamedTuple):
    label: str
    text: str
    verdict: Literal["", "warning", "PROBLEM"] = ""


class Report:
    def __init__(self) -> None:
        self.problems = self.warnings = 0

    def section(self, title: str, rows: Iterable[Row]) -> None:
        print(_anonymous(title), flush=True)
        for label, text, verdict in rows:
            self.problems += verdict == "PROBLEM"
            self.warnings += verdict == "warning"
            lines = textwrap.fill(
                _anonymous(f"{verdict}: {text}" if verdict else text),
                _LINE_WIDTH,
                initial_indent=f"  {_anonymous(label):<{_LABEL_WIDTH}} ",
                subsequent_indent=" " * (_LABEL_WIDTH + 3),
                break_long_words=False,
                break_on_hyphens=False,
            )
            print(lines, flush=True)
        print()

    def finish(self) -> bool:
        print(f"Problems: {self.problems}. Warnings: {self.warnings}.")
        return not self.problems


def _anonymous(text: str) -> str:
    """A home folder is named for its user."""
    home = str(Path("~").expanduser())
    return printable(text if home == "/" else text.replace(f"{home}/", "~/"))
