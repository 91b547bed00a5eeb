"""Drives the Chromium that is on PATH."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from playwright.async_api import Browser, async_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")


@asynccontextmanager
async def chromium() -> AsyncIterator[Browser]:
    program = next(filter(None, map(shutil.which, _NAMES)), None)
    if program is None:
        raise RuntimeError(
            f"This needs a browser, and none of {', '.join(_NAMES)} is on PATH. "
            "On Debian: sudo apt-get install chromium"
        )
    async with async_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        yield await playwright.chromium.launch(executable_path=program, args=flags)
