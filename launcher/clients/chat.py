"""`kvrelay chat`: a conversation in the terminal. Answers go to stdout, and all else to stderr."""

import asyncio
import codecs
import contextlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console

from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path
from kvrelay.internal.units import format_seconds
from launcher.clients.api import Api, Json, RequestFailed
from launcher.clients.progress_bar import ProgressBar
from launcher.clients.settings import ChatSettings
from launcher.terminal import printable

_HELP = "/file PATH adds a file, /clear starts again, and /quit or Ctrl-D ends."
_MOST_FILE_BYTES = 64 << 20

_notes = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def run(settings: ChatSettings) -> None:
    chat = _Chat(settings)
    typed = sys.stdin.isatty()
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        _notes.print(f"Chatting with {printable(chat.model)}. {_HELP}", style="dim")
    while True:
        line = _read_line("\n> " if typed else "")
        if line == "/quit":
            return
        try:
            chat.take(line)
        except SetupError as error:
            if not typed:  # a script must not go on without its answer
                raise
            _notes.print(str(error), style="red")
        except KeyboardInterrupt:
            if not typed:
                raise
            _notes.print("Stopped.", style="dim")


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return "/quit"


class _Chat:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings = settings
        self._asks_for_progress = _notes.is_terminal
        self._clear()
        if settings.file:
            self._add_file(settings.file)
        self.model = settings.served_model_name or asyncio.run(self._first_model())

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if line == "/clear":
            self._clear()
        elif command == "/file" and argument:
            self._add_file(argument.strip().strip("'\""))
        elif command.startswith("/") and command[1:].isalpha() and not argument:
            raise SetupError(_HELP)
        elif line:
            asyncio.run(self._ask(line))

    def _clear(self) -> None:
        self._messages = system_messages(self._settings.system)
        self._files: list[str] = []  # they go before the next question, and so stay a prefix

    def _add_file(self, name: str) -> None:
        path = user_path(name)
        text = read_text(path)
        self._files.append(file_in_prompt(path, text))
        _notes.print(f"Read {path.name}: {len(text):,} characters.", style="dim")

    async def _first_model(self) -> str:
        async with Api(self._settings) as api:
            return await api.first_model()

    async def _ask(self, question: str) -> None:
        """Prints an answer, and keeps what came of it. A question that got none is forgotten."""
        asked = [
            *self._messages,
            {"role": "user", "content": "\n\n".join([*self._files, question])},
        ]
        pieces: list[str] = []
        try:
            summary = await self._answer(asked, pieces)
        finally:
            if any(pieces):
                print(flush=True)
                self._messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
                self._files = []
        _notes.print(printable(summary), style="dim")

    async def _answer(self, messages: list[dict[str, str]], pieces: list[str]) -> str:
        try:
            return await self._stream(messages, pieces)
        except RequestFailed as error:
            if not (self._asks_for_progress and "return_progress" in str(error)):
                raise
        self._asks_for_progress = False  # some servers refuse a field that they do not know
        return await self._stream(messages, pieces)

    async def _stream(self, messages: list[dict[str, str]], pieces: list[str]) -> str:
        settings = self._settings
        options = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
        body: Json = {name: value for name, value in options.items() if value is not None}
        if self._asks_for_progress:
            body["return_progress"] = True
        times: list[float] = []
        usage: Json = {}
        async with Api(settings) as api:
            began = time.perf_counter()
            chunks = api.chat(body | {"model": self.model, "messages": messages})
            async with contextlib.aclosing(chunks):
                with ProgressBar(_notes) as bar:
                    async for chunk in chunks:
                        if chunk.progress:
                            bar.update(chunk.progress)
                        if chunk.has_token:
                            bar.close()
                            times.append(time.perf_counter() - began)
                        pieces.append(chunk.text)
                        print(printable(chunk.text), end="", flush=True)
                        usage = chunk.usage or usage
        return _summary(times or [time.perf_counter() - began], usage, chunk.headers)


def _summary(times: list[float], usage: Json, headers: Mapping[str, str]) -> str:
    parts = [f"TTFT {format_seconds(times[0])}"]
    if predicted := headers.get("x-kvrelay-predicted-ttft-ms"):
        parts[0] += f" (predicted {format_seconds(float(predicted) / 1000)})"
    if usage:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        parts.append(f"{usage['prompt_tokens']:,} tokens in ({cached:,} cached)")
        parts.append(f"{usage['completion_tokens']:,} out")
        if len(times) > 1:
            parts[-1] += f" at {(usage['completion_tokens'] - 1) / (times[-1] - times[0]):.0f}/s"
    route = ""
    if decode := headers.get("x-kvrelay-decode"):
        prefill = headers.get("x-kvrelay-prefill-chain") or headers.get("x-kvrelay-prefill", "")
        route = f"\nRoute: prefill {prefill.replace(',', ' > ')}, decode {decode}"
    return ", ".join(parts) + route


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def file_in_prompt(path: Path, text: str) -> str:
    """Words a file for the model. Other words would miss the KV that users have stored."""
    return f"The file {path.name}:\n\n{text}"


def read_text(path: Path) -> str:
    """Reads a text file: UTF-8, UTF-16 with its mark, or else Windows' code page."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > _MOST_FILE_BYTES:
        raise SetupError(f"{path} is larger than {_MOST_FILE_BYTES >> 20} MiB.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text or text.startswith("%PDF"):
        raise SetupError(f"{path} is not plain text. Convert it first.")
    if not text.strip():
        raise SetupError(f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
