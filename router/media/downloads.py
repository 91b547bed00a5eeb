"""Fetches a request's pictures, from the hosts of --allowed-media-domains alone."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing
from functools import cache

import httpx

import kvrelay
from kvrelay.internal.host import awake
from router.errors import ApiError, InvalidMedia
from router.media.pictures import RemotePicture, too_many_bytes

FETCH_SECONDS = 30.0  # for all of a request's files
MAX_REDIRECTS = 5
_CONNECTIONS = 8  # of one request
_DEFAULT_PORTS = {"http": 80, "https": 443}
# A compressed reply is never inflated, so it cannot outgrow what was counted.
_HEADERS = {"user-agent": f"kvrelay/{kvrelay.__version__}", "accept-encoding": "identity"}

_certificates = cache(httpx.create_ssl_context)


class _NotFetched(Exception):
    """Its message goes on from "The picture's URL"."""


class Downloads:
    """One request's downloads. They share no connection or cookie with another's."""

    def __init__(
        self, domains: Collection[str], max_bytes: int, count: Callable[[int], None]
    ) -> None:
        """`count` is told of all the bytes that come, and may refuse them."""
        self._domains = domains
        self._max_bytes = max_bytes
        self._count = count
        self._received = 0
        self._uses: Counter[str] = Counter()

    async def fetch(self, pictures: Sequence[RemotePicture]) -> dict[str, bytes]:
        """Returns the file at each URL. One that repeats is fetched once, and counted each time."""
        for url, param in pictures:
            if problem := self._problem_with(url):
                raise _refusal(param, problem)
        if not pictures:
            return {}
        params = dict(reversed(pictures))  # each URL's first
        self._uses.update(each.url for each in pictures)
        async with httpx.AsyncClient(
            headers=_HEADERS,
            verify=await asyncio.to_thread(_certificates),
            limits=httpx.Limits(max_connections=_CONNECTIONS),
            timeout=None,
        ) as client:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = {
                        url: group.create_task(self._get(client, url, param))
                        for url, param in params.items()
                    }
            except* ApiError as errors:
                raise errors.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    def _problem_with(self, text: str) -> str | None:
        """Says why a URL may not be fetched. The parser is the one that will connect to it."""
        try:
            url = httpx.URL(text)
            host = url.raw_host.decode()
        except (httpx.InvalidURL, ValueError):
            url = httpx.URL()
            host = ""
        if url.scheme not in _DEFAULT_PORTS or not host or not 0 <= (url.port or 0) <= 65535:
            return "should be a data: URL" + (", or one of http or https" if self._domains else "")
        host = f"[{host}]" if ":" in host else host
        address = f"{host}:{_DEFAULT_PORTS[url.scheme] if url.port is None else url.port}"
        if host in self._domains or address in self._domains:
            return None
        return (
            f"leads to {url.netloc.decode()[:100]}, which is not in this server's "
            "--allowed-media-domains. Send the picture as a data: URL"
        )

    async def _get(self, client: httpx.AsyncClient, url: str, param: str) -> bytes:
        try:
            async with awake.timeout(FETCH_SECONDS):
                return await self._follow(client, url)
        except TimeoutError:
            raise _refusal(param, f"could not be fetched in {FETCH_SECONDS:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            reason = str(error)[:200] or type(error).__name__
            raise _refusal(param, f"could not be fetched: {reason.rstrip('.')}") from error
        except _NotFetched as error:
            raise _refusal(param, str(error)) from None

    async def _follow(self, client: httpx.AsyncClient, url: str) -> bytes:
        """Follows the redirects, and checks each against the list before it connects."""
        request = client.build_request("GET", url)
        for _ in range(1 + MAX_REDIRECTS):
            async with aclosing(await client.send(request, stream=True)) as response:
                if response.next_request is None:
                    return await self._read(response, self._uses[url])
            request = response.next_request
            if problem := self._problem_with(str(request.url)):
                raise _NotFetched(f"is redirected, and the new one {problem}")
        raise _NotFetched(f"is redirected more than {MAX_REDIRECTS} times")

    async def _read(self, response: httpx.Response, uses: int) -> bytes:
        if not response.is_success:
            raise _NotFetched(f"was answered with the status {response.status_code}")
        self._check_room(uses * int(response.headers.get("content-length", 0)))
        file = bytearray()
        async for chunk in response.aiter_raw():
            size = uses * len(chunk)
            self._check_room(size)
            self._count(size)
            self._received += size
            file += chunk
        return bytes(file)

    def _check_room(self, size: int) -> None:
        if self._received + size > self._max_bytes:
            raise too_many_bytes(self._max_bytes)


def _refusal(param: str, problem: str) -> InvalidMedia:
    return InvalidMedia(f"{param}: The picture's URL {problem}.", param=param)
