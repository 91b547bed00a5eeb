"""`kvrelay warm`: has documents computed ahead of time, so that questions on them start at once."""

import asyncio
import contextlib
import sys
import time

from rich.console import Console

from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path
from kvrelay.internal.units import format_seconds
from launcher.clients.api import Api, Json, RequestFailed
from launcher.clients.chat import file_in_prompt, read_text, system_messages
from launcher.clients.progress_bar import ProgressBar
from launcher.clients.settings import WarmSettings
from launcher.terminal import printable

_REFUSED = (400, 413)  # for what is in one file, such as too many tokens

_notes = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def run(settings: WarmSettings) -> None:
    if not settings.file:
        raise SetupError("Give the documents to compute, as in --file report.txt.")
    num_failed = asyncio.run(_warm_all(settings))
    if num_failed:
        _notes.print(f"{num_failed} of {len(settings.file)} files failed.", style="red")
        sys.exit(1)


async def _warm_all(settings: WarmSettings) -> int:
    """Goes on past a bad file, since nobody may be watching. Returns how many there were."""
    num_failed = 0
    async with Api(settings) as api:
        model = settings.served_model_name or await api.first_model()
        for number, name in enumerate(settings.file, 1):
            try:
                body = _request(name, settings) | {"model": model}
                summary = await _warm(api, body, f"{number}/{len(settings.file)} {name}")
            except SetupError as error:
                if isinstance(error, RequestFailed) and error.status not in _REFUSED:
                    raise
                _notes.print(printable(f"{name}: {error}"), style="red")
                num_failed += 1
            else:
                print(printable(f"{name}: {summary}"), flush=True)
    return num_failed


def _request(name: str, settings: WarmSettings) -> Json:
    """Writes the request with which `chat --file` would begin, up to its question."""
    path = user_path(name)
    message = {"role": "user", "content": file_in_prompt(path, read_text(path))}
    return {
        "messages": [*system_messages(settings.system), message],
        "max_tokens": 0,  # which also asks for the lowest priority
        "return_progress": True,
    }


async def _warm(api: Api, body: Json, label: str) -> str:
    """Sends the request, and says what it took."""
    began = time.perf_counter()
    usage: Json = {}
    async with contextlib.aclosing(api.chat(body)) as chunks:
        with ProgressBar(_notes, label) as bar:
            async for chunk in chunks:
                if chunk.progress:
                    bar.update(chunk.progress)
                usage = chunk.usage or usage
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    seconds = format_seconds(time.perf_counter() - began)
    return f"{usage.get('prompt_tokens', 0):,} tokens ({cached:,} cached) in {seconds}"
