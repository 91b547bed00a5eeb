"""`kvrelay warm`: has documents computed ahead of time, so that questions on them start at once."""

import asyncio
import contextlib
import sys
import time
from pathlib import Path

from kvrelay.internal.errors import SetupError
from kvrelay.internal.units import format_seconds
from launcher.clients.api import Api, Json, RequestFailed
from launcher.clients.documents import find_files, read_document
from launcher.clients.messages import system_messages, user_message
from launcher.clients.notes import console, note
from launcher.clients.progress_bar import ProgressBar
from launcher.clients.settings import DocumentSettings
from launcher.terminal import printable


def run(settings: DocumentSettings) -> None:
    paths = [path for name in settings.file for path in find_files(name)]
    if not paths:
        raise SetupError("Give the documents to compute, as in --file report.txt.")
    num_failed = asyncio.run(_warm_all(paths, settings))
    if num_failed:
        note(f"{num_failed} of {len(paths)} files failed.", "red")
        sys.exit(1)


async def _warm_all(paths: list[Path], settings: DocumentSettings) -> int:
    """Goes on past a bad file, since nobody may be watching. Returns how many there were."""
    num_failed = 0
    async with Api(settings) as api:
        model = settings.served_model_name or await api.first_model()
        for number, path in enumerate(paths, 1):
            try:
                body = _request(path, settings) | {"model": model}
                summary = await _warm(api, body, f"{number}/{len(paths)} {path}")
            except SetupError as error:
                if isinstance(error, RequestFailed) and not error.blames_content:
                    raise
                note(f"{path}: {error}" if isinstance(error, RequestFailed) else str(error), "red")
                num_failed += 1
            else:
                print(printable(f"{path}: {summary}"), flush=True)
    return num_failed


def _request(path: Path, settings: DocumentSettings) -> Json:
    """Writes the request with which `chat --file` would begin, up to its question."""
    message = user_message([read_document(path, settings.encoding)])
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
        with ProgressBar(console, label) as bar:
            async for chunk in chunks:
                if chunk.progress:
                    bar.update(chunk.progress)
                usage = chunk.usage or usage
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    seconds = format_seconds(time.perf_counter() - began)
    return f"{usage.get('prompt_tokens', 0):,} tokens ({cached:,} cached) in {seconds}"
