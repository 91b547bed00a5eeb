"""The command line of a client that takes several files after one `--file`, as from a glob."""

from typing import Any

from typer.core import TyperCommand

_FLAG = "--file"


class FilesCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeats the flag before each further file. A word with :// is the server's URL."""
        words: list[str] = []
        for word in args:
            follows_file = words and (words[-2:-1] == [_FLAG] or words[-1].startswith(f"{_FLAG}="))
            if follows_file and not word.startswith("-") and "://" not in word:
                words.append(_FLAG)
            words.append(word)
        return super().parse_args(ctx, words)
