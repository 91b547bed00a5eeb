"""How a recording is uploaded: its form, its limits, and the file that holds it meanwhile."""

import asyncio
import errno
import gzip
import tempfile
from pathlib import Path

import httpx
import pytest

import kvrelay
from tests.router.conftest import refusal
from tests.speech.models import babble, silence, wav
from tests.speech.test_api import SHORT, loaded, unstarted  # noqa: F401
from tests.support.scripted import until

PATH = "/v1/audio/transcriptions"
ON_DISK = wav(silence(40), babble(2))


@pytest.fixture
def rig(unstarted, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    unstarted.say(" Hello.")
    return unstarted


def as_form(file):
    request = httpx.Request("POST", "/", files={"file": file})
    return request.read(), {"content-type": request.headers["content-type"]}


def spooled(folder):
    """Whether this process has a file of that folder open."""
    return any(fd.resolve().parent == folder for fd in Path("/proc/self/fd").iterdir())


async def in_parts(body, before_last=None):
    """Makes httpx send a body without a Content-Length."""
    yield body[:-100]
    if before_last:
        await before_last.wait()
    yield body[-100:]


async def test_an_upload_may_exceed_the_body_limit_and_is_freed_at_its_end(rig, tmp_path):
    await rig.start(max_body_bytes=100_000)
    body, headers = as_form(ON_DISK)
    finish = asyncio.Event()
    post = asyncio.create_task(rig.http.post(PATH, content=in_parts(body, finish), headers=headers))
    await until(lambda: spooled(tmp_path))
    assert not list(tmp_path.iterdir())
    finish.set()
    assert (await post).json() == {"text": "Hello.", "usage": {"type": "duration", "seconds": 42}}
    await until(lambda: not spooled(tmp_path))

    left = asyncio.create_task(
        rig.http.post(PATH, content=in_parts(body, asyncio.Event()), headers=headers)
    )
    await until(lambda: spooled(tmp_path))
    left.cancel()
    await until(lambda: not spooled(tmp_path))


async def test_too_many_bytes_or_seconds_are_a_413(rig):
    await rig.start(max_upload_bytes=1 << 20, max_audio_duration=10)
    body, headers = as_form(ON_DISK)
    for content, more in [
        (body, {}),
        (in_parts(body), {}),
        (gzip.compress(body), {"content-encoding": "gzip"}),
    ]:
        reply = await rig.http.post(PATH, content=content, headers=headers | more)
        assert "limit of 1048576 bytes" in refusal(reply, 413)
    assert "--max-audio-duration" in refusal(await rig.upload(wav(silence(11))), 413)
    async with kvrelay.AsyncClient(rig.endpoints.grpc_address) as client:
        with pytest.raises(kvrelay.KvrelayError, match="limit of 1048576 bytes"):
            await client.transcribe(ON_DISK)
    assert not rig.decoder.requests
    assert (await rig.upload()).status_code == 200


async def test_a_wrong_form_is_explained(rig):
    await rig.start()
    body, headers = as_form(SHORT)
    for request, words in [
        ({"json": {"file": "talk.mp3"}}, "multipart/form-data"),
        ({"files": {"audio": SHORT}}, "should have a file"),
        ({"files": {"file": (None, "talk.mp3")}}, "should have a file"),
        ({"files": [("file", SHORT), ("file", SHORT)]}, "Too many files"),
        ({"files": {"file": SHORT}, "data": {"prompt": "a" * 70_000}}, "cannot be read"),
        ({"content": b"no form", "headers": headers}, "cannot be read"),
        ({"content": body, "headers": {"content-type": "multipart/form-data"}}, "boundary"),
        ({"content": body[:-1000], "headers": headers}, "should have a file"),
    ]:
        assert words in refusal(await rig.http.post(PATH, **request))


async def test_a_full_disk_is_a_503_and_small_files_are_still_served(rig, monkeypatch):
    def fail(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    await rig.start()
    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    assert "TMPDIR" in refusal(await rig.upload(ON_DISK), 503)
    assert (await rig.upload()).status_code == 200
