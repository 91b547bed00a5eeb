"""`kvrelay chat`: a conversation in the terminal. Answers go to stdout, and all else to stderr."""

import asyncio
import contextlib
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from kvrelay.internal.errors import SetupError
from kvrelay.internal.units import format_seconds
from launcher.clients.api import Api, Json, RequestFailed
from launcher.clients.documents import (
    MOST_BYTES,
    Document,
    decode_text,
    parse_document,
    read_documents,
)
from launcher.clients.messages import system_messages, user_message
from launcher.clients.notes import console, note
from launcher.clients.progress_bar import ProgressBar
from launcher.clients.settings import ChatSettings
from launcher.terminal import printable

_HELP = "/file PATH adds a file, /clear starts again, and /quit or Ctrl-D ends."
_PICTURE_CHARACTERS = 4000  # a text of about as many tokens as a photo


def run(settings: ChatSettings) -> None:
    chat = _Chat(settings)
    if settings.question is not None:
        _ask_once(chat, settings.question, settings.encoding)
    elif sys.stdin.isatty():
        _converse(chat)
    else:
        _follow_script(chat, settings.encoding)


def _ask_once(chat: "_Chat", question: str, encoding: str | None) -> None:
    """Asks one question. What is piped in is a document, as in `git diff | kvrelay chat ...`."""
    if not question.strip():
        raise SetupError("The question is empty.")
    piped = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(MOST_BYTES + 1)
    if piped.strip():
        chat.add(parse_document(piped, Path("stdin"), encoding))
    chat.ask(question)


def _follow_script(chat: "_Chat", encoding: str | None) -> None:
    """Takes each line of a pipe. An error ends it: a script must not go on without its answer."""
    for data in sys.stdin.buffer:
        line = decode_text(data, "stdin", encoding).strip()
        if line == "/quit":
            return
        chat.take(line)


def _converse(chat: "_Chat") -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    note(f"Chatting with {chat.model}. {_HELP}")
    while (line := _read_line()) != "/quit":
        try:
            chat.take(line)
        except SetupError as error:
            note(str(error), "red")
            if isinstance(error, RequestFailed) and error.blames_content:
                chat.recover_from(error, line)
        except KeyboardInterrupt:
            note("Stopped.")


def _read_line() -> str:
    try:
        return input("\n> ").strip()
    except EOFError:
        return "/quit"


def _unquoted(path: str) -> str:
    """Undoes the quotes or backslashes that a terminal adds to a file that is dragged into it."""
    with contextlib.suppress(ValueError):
        if len(words := shlex.split(path)) == 1:
            return words[0]
    return path.strip("'\"")


class _Chat:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings = settings
        self._asks_for_progress = console.is_terminal
        self._messages = system_messages(settings.system)
        self._unsent: list[Document] = []  # they go with the next question
        for name in settings.file:
            self._add_files(name)
        self.model = settings.served_model_name or asyncio.run(self._first_model())

    def take(self, line: str) -> None:
        """Runs a command, or asks a question."""
        command, _, argument = line.partition(" ")
        if line == "/clear":
            self._messages = system_messages(self._settings.system)
            self._unsent = []
        elif command == "/file" and argument:
            self._add_files(_unquoted(argument.strip()))
        elif command.startswith("/") and command[1:].isalpha() and not argument:
            raise SetupError(_HELP)
        elif line:
            self.ask(line)

    def add(self, document: Document) -> None:
        self._unsent.append(document)
        note(f"Read {document.describe()}.")

    def ask(self, question: str) -> None:
        """Prints an answer, and keeps what came of it. A question that got none is forgotten."""
        asked = [*self._messages, user_message(self._unsent, question)]
        pieces: list[str] = []
        try:
            summary = asyncio.run(self._answer(asked, pieces))
        finally:
            if any(pieces):
                print(flush=True)
                self._messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
                self._unsent = []
        note(summary)

    def recover_from(self, refusal: RequestFailed, question: str) -> None:
        """Drops the file that a refusal is likeliest about, or every question would fail too."""
        overflows_context = "context" in str(refusal)
        is_too_long = overflows_context or refusal.status == 413

        def size(document: Document) -> int:
            """A picture's tokens, unlike its bytes, hardly grow with its file."""
            if document.is_picture and overflows_context:
                return _PICTURE_CHARACTERS
            return len(document.content)

        if is_too_long:
            suspects = [each for each in self._unsent if size(each) > len(question)]
        else:
            suspects = [each for each in self._unsent if each.is_picture]
        if suspects:
            largest = max(suspects, key=size)
            self._unsent.remove(largest)
            note(f"Dropped {largest.name}. Ask again to go on without it.", "yellow")
        elif is_too_long:
            note("Ask a shorter question, or start again with /clear.", "yellow")

    def _add_files(self, name: str) -> None:
        for document in read_documents(name, self._settings.encoding):
            self.add(document)

    async def _first_model(self) -> str:
        async with Api(self._settings) as api:
            return await api.first_model()

    async def _answer(self, messages: list[Json], pieces: list[str]) -> str:
        try:
            return await self._stream(messages, pieces)
        except RequestFailed as error:
            if not (self._asks_for_progress and "return_progress" in str(error)):
                raise
        self._asks_for_progress = False  # some servers refuse a field that they do not know
        return await self._stream(messages, pieces)

    async def _stream(self, messages: list[Json], pieces: list[str]) -> str:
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
                with ProgressBar(console) as bar:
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
