"""The command line of the clients, which also takes a question, globs and the server's config.

All three are reduced to flags and defaults, and typer does the rest.
"""

import os
import re
import socket
from collections import deque
from typing import Any

from typer.core import TyperCommand

from kvrelay.internal.net.sockets import address_to_reach
from kvrelay.internal.settings import parse_url
from launcher.arguments import config_file, scopes
from launcher.arguments.flags import CONFIG_VARIABLE, variable_name
from launcher.arguments.raw_setting import BadSetting
from launcher.arguments.server_command import NAMES
from router.settings import RouterSettings

_FILE_NAME = re.compile(r"[^\s:]+\.(txt|md|rst|pdf|csv|json|html|log|py|sh|png|jpe?g|webp)", re.I)


class ClientCommand(TyperCommand):
    """Calls a server. Its contexts are typed Any: typer keeps their class private."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags, loose = self._split(args)
        if self._takes("--question"):
            if loose and _names_a_file(loose[0]):
                ctx.fail(f"{loose[0]} looks like a file. Put --file before it.")
            index = 1 if loose and _is_server(loose[0]) else 0
            if len(loose) > index + 1:
                ctx.fail("There is an extra argument. Put any URL first, and quote the question.")
            flags = [*(("--question", question) for question in loose[index:]), *flags]
            loose = loose[:index]
        given = dict(flags)
        # typer would split the variable at its spaces.
        one_file = os.environ.get(variable_name("file"), "")
        if self._takes("--file") and "--file" not in given and os.access(one_file, os.F_OK):
            flags.insert(0, ("--file", one_file))
        # The variable must not hand its server's key to another.
        names_server = loose or os.environ.get(variable_name("url"))
        path = given.get("--config") or (not names_server and os.environ.get(CONFIG_VARIABLE))
        if path and not given.keys() & {"-h", "--help"}:
            try:
                ctx.default_map = _defaults_in(path)
            except BadSetting as error:
                ctx.fail(str(error))
        words = [flag if value is None else f"{flag}={value}" for flag, value in flags]
        return super().parse_args(ctx, [*loose, *words])

    def _split(self, args: list[str]) -> tuple[list[tuple[str, str | None]], list[str]]:
        """Returns the flags with their values, and the other words."""
        flags: list[tuple[str, str | None]] = []
        loose: list[str] = []
        words = deque(args)
        while words:
            word = words.popleft()
            if word == "--":
                return flags, [*loose, *words]
            if not word.startswith("-"):
                loose.append(word)
                continue
            flag, equals, value = word.partition("=")
            if equals:
                flags.append((flag, value))
            else:
                flags.append((flag, words.popleft() if words and self._takes(flag) else None))
            while flag == "--file" and words and self._is_further_file(words[0]):
                flags.append((flag, words.popleft()))
        return flags, loose

    def _takes(self, flag: str) -> bool:
        """Whether the command has this flag, and the flag has a value."""
        return any(flag in each.opts and not getattr(each, "is_flag", True) for each in self.params)

    def _is_further_file(self, word: str) -> bool:
        """Whether a word after `--file FILE` is another file, as from a glob."""
        if word.startswith("-") or "://" in word:
            return False
        return not self._takes("--question") or os.access(word, os.F_OK) or _names_a_file(word)


def _names_a_file(word: str) -> bool:
    """Whether a word is meant as a file, even a missing one.

    notes.md is a host's name too, and that host would get the key and the other files.
    """
    is_path = "." in word or "/" in word
    return bool(_FILE_NAME.fullmatch(word)) or (is_path and os.access(word, os.F_OK))


def _is_server(word: str) -> bool:
    """Whether a first argument is a URL. A plain word, such as hello, is one if it names a host."""
    try:
        parse_url(word)
        if re.fullmatch(r"[A-Za-z]+\.?", word):
            socket.getaddrinfo(word, None)
    except (ValueError, OSError):
        return bool(re.fullmatch(r"\w+://\S*", word))  # a wrong URL, which typer will refuse
    return True


def _defaults_in(path: str) -> dict[str, Any]:
    """Returns the URL and the keys of the router that a config file describes."""
    settings = scopes.settings_for(config_file.read(path, NAMES), None, "router")

    def value_of(field: str) -> str:
        setting = settings.get(field.replace("_", "-"))
        in_file = setting.single() if setting and setting.values else None
        default = getattr(RouterSettings, field) or ""
        return os.environ.get(variable_name(field)) or in_file or str(default)

    if not value_of("port").isdecimal() or not int(value_of("port")):
        raise BadSetting(f"{path} does not say which port the router has. Give its URL.")
    scheme = "https" if value_of("ssl_certfile") else "http"
    url = f"{scheme}://{address_to_reach(value_of('host'), int(value_of('port')))}"
    keys = settings.get("api-key")
    return {"url": url} | ({"api_key": list(keys.values)} if keys else {})
