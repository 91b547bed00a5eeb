"""What `chat` and `warm` say beside their results. It goes to stderr."""

from rich.console import Console

from launcher.terminal import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str, style: str = "dim") -> None:
    console.print(printable(text), style=style)
