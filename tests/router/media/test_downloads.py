"""Fetching pictures, from servers on loopback."""

import asyncio
import gzip
import ssl
from contextlib import AsyncExitStack, suppress

import pytest
import trustme

from router.errors import InvalidMedia, MediaTooLarge, Overloaded
from router.media import downloads
from router.media.downloads import Downloads
from router.media.pictures import RemotePicture
from router.settings import parse_media_domain
from tests.support.file_host import FileHost, redirect


@pytest.fixture
async def start_host(monkeypatch):
    async def start(**options):
        return await stack.enter_async_context(FileHost(**options))

    monkeypatch.setenv("no_proxy", "*")
    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def host(start_host):
    return await start_host()


async def fetch(domains, *urls, max_bytes=1000, count=lambda size: None):
    pictures = [RemotePicture(url, "input.0") for url in urls]
    files = await Downloads(domains, max_bytes, count).fetch(pictures)
    return [files[url] for url in urls]


async def test_an_allowed_host_is_fetched_from_through_its_redirects(host):
    host.replies |= {"/a": b"first", "/b": redirect("/c"), "/c": b"second"}
    for domain in ("127.0.0.1", host.address):
        sizes = []
        files = await fetch([domain], host.url("/a"), host.url("/b"), count=sizes.append)
        assert files == [b"first", b"second"]
        assert sum(sizes) == 11


async def test_nothing_is_fetched_if_any_url_is_not_allowed(host, start_host):
    other = await start_host()
    port = host.address.partition(":")[2]
    for domains, url in [
        ([], host.url("/a")),
        ([other.address], host.url("/a")),
        (["localhost"], host.url("/a")),
        (["127.0.0.1"], f"http://localhost:{port}/a"),
        ([other.address], f"http://{other.address}@{host.address}/a"),
        ([other.address], f"http://{host.address}#@{other.address}/a"),
    ]:
        with pytest.raises(InvalidMedia, match=r"input\.0: .* --allowed-media-domains"):
            await fetch(domains, other.url("/a"), url)
    assert not host.requests + other.requests


async def test_only_http_is_fetched(host, tmp_path):
    (tmp_path / "a.png").write_bytes(b"private")
    paths = [(tmp_path / "a.png").as_uri(), str(tmp_path / "a.png"), ""]
    odd = [f"ftp://{host.address}/a", "http://127.0.0.1:x/", "http://127.0.0.1:99999/", "http://\0"]
    for url in paths + odd:
        with pytest.raises(InvalidMedia, match="should be a data: URL"):
            await fetch(["127.0.0.1"], url)


async def test_a_redirect_cannot_leave_the_list(host, start_host, tmp_path):
    other = await start_host()
    other.replies["/a"] = b"file"
    for target in (other.url("/a"), f"//{other.address}/a", tmp_path.as_uri(), "http://["):
        host.replies |= {"/a": redirect("/b"), "/b": redirect(target)}
        with pytest.raises(InvalidMedia):
            await fetch([host.address], host.url("/a"))
    assert not other.requests
    host.replies["/b"] = redirect(other.url("/a"))
    assert await fetch([host.address, other.address], host.url("/a")) == [b"file"]


async def test_a_failure_is_explained(host, monkeypatch):
    async def drip(writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not writer.is_closing():
            writer.write(b".")
            await asyncio.sleep(0.05)

    async def cut_short(writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf")

    host.replies |= {"/loop": redirect("/loop"), "/drip": drip, "/cut": cut_short}
    for path, words in [
        ("/no", "status 404"),
        ("/loop", "more than 5 times"),
        ("/cut", "fetched: "),
    ]:
        with pytest.raises(InvalidMedia, match=words):
            await fetch([host.address], host.url(path))
    monkeypatch.setattr(downloads, "FETCH_SECONDS", 0.3)
    with pytest.raises(InvalidMedia, match=r"in 0\.3 s"):
        await fetch([host.address], host.url("/drip"))


async def test_the_files_share_one_limit_and_the_routers_budget(host):
    async def endless(writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(ConnectionError):
            while True:
                writer.write(bytes(100))
                await writer.drain()
                await asyncio.sleep(0)

    async def announced(writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 1001\r\n\r\n")

    async def compressed(writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + packed)

    def refuse(size):
        raise Overloaded("Full", code="queue_full", retry_seconds=1)

    packed = gzip.compress(bytes(100_000))
    host.replies |= {"/a": bytes(600), "/b": bytes(600), "/zip": compressed}
    host.replies |= {"/endless": endless, "/announced": announced}
    for paths in (["/a", "/b"], ["/a", "/a"], ["/endless"], ["/announced"]):
        with pytest.raises(MediaTooLarge, match="--max-picture-bytes"):
            await fetch([host.address], *map(host.url, paths))
    assert await fetch([host.address], host.url("/zip")) == [packed]
    with pytest.raises(Overloaded):
        await fetch([host.address], host.url("/a"), count=refuse)


async def test_a_certificate_is_verified(start_host, monkeypatch, tmp_path):
    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    host = await start_host(tls=tls)
    host.replies["/a"] = b"file"
    with pytest.raises(InvalidMedia, match="CERTIFICATE_VERIFY_FAILED"):
        await fetch([host.address], host.url("/a"))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr(downloads, "_certificates", downloads._certificates.__wrapped__)
    assert await fetch([host.address], host.url("/a")) == [b"file"]


def test_a_domain_is_an_exact_host():
    assert parse_media_domain("Img.Example.com:8443") == "img.example.com:8443"
    for text in ("*", "*.example.com", "https://example.com", "example.com/pictures"):
        with pytest.raises(ValueError, match="exact HOST"):
            parse_media_domain(text)
