"""Draws a prompt's progress on a terminal, from the `prompt_progress` of a stream's chunks."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from kvrelay.internal.units import format_seconds
from launcher.clients.api import Json
from launcher.terminal import printable


class ProgressBar:
    """It shows from the first report of an unfinished prompt, and leaves no trace."""

    def __init__(self, console: Console, label: str = "Reading") -> None:
        self._shows = console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", style="dim"),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,  # answers go there, even if it is no terminal
        )
        self._task = self._bar.add_task(printable(label), detail="")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, progress: Json) -> None:
        total = int(progress.get("total", 0))
        processed = int(progress.get("processed", 0))
        if not self._shows or processed >= total:
            self.close()
            return
        detail = f"{processed:,} of {total:,} tokens"
        if "remaining_ms" in progress:  # llama.cpp does not say
            detail += f", {format_seconds(progress['remaining_ms'] / 1000)} left"
        self._bar.update(self._task, total=total, completed=processed, detail=detail)
        self._bar.start()
        self._bar.refresh()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
