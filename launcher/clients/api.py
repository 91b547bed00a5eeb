"""A client for any OpenAI-compatible server, and for a router's /mesh."""

import json
import ssl
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import httpx

import kvrelay
from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.sockets import is_loopback
from launcher.clients.settings import ClientSettings
from launcher.terminal import printable

Json = dict[str, Any]

_ASK_TIMEOUT = httpx.Timeout(10)
# A prefill can take minutes, in which other servers send nothing.
_STREAM_TIMEOUT = httpx.Timeout(1800, connect=10)


class RequestFailed(SetupError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(message))
        self.status = status

    @property
    def blames_content(self) -> bool:
        """Whether the server refused what the request holds, such as too many tokens."""
        return self.status in (400, 413)


class Chunk(NamedTuple):
    text: str
    has_token: bool  # or else it only opens or closes the answer
    usage: Json | None
    headers: Mapping[str, str]
    progress: Json | None = None  # of the prompt, if the request has return_progress


class Api:
    def __init__(self, settings: ClientSettings) -> None:
        self.url = settings.url.rstrip("/").removesuffix("/v1")
        headers = {"user-agent": f"kvrelay/{kvrelay.__version__}"}
        if settings.api_key:
            headers["authorization"] = f"Bearer {settings.api_key[0]}"
        try:
            trusted = ssl.create_default_context(cafile=settings.ssl_ca_certs)
        except OSError as error:
            raise SetupError(f"Cannot use {settings.ssl_ca_certs}: {error.strerror}.") from error
        with self._failing():
            local = is_loopback(httpx.URL(self.url).host)
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers=headers,
            verify=trusted,
            trust_env=not local,  # a proxy could not reach it
            # A request must neither wait for a connection, nor get one that the server is closing.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def first_model(self) -> str:
        """Returns the first model that generates. Other servers do not say which do."""
        with self._failing():
            models = (await self._get("/v1/models"))["data"]
            generating = [each for each in models if each.get("task") in (None, "generate")]
            return str((generating or models)[0]["id"])

    async def mesh(self) -> tuple[list[Json], list[Json]]:
        """Returns the router's models, which release 0.1.0 does not list, and its nodes."""
        with self._failing():
            mesh = await self._get("/mesh")
            return list(mesh.get("models", ())), list(mesh["nodes"])

    async def chat(self, body: Json) -> AsyncGenerator[Chunk, None]:
        """Streams an answer's chunks. Raises RequestFailed unless the answer comes whole."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        request = self._http.stream(
            "POST",
            "/v1/chat/completions",
            content=json.dumps(body),
            headers={"content-type": "application/json"},
            timeout=_STREAM_TIMEOUT,
        )
        with self._failing():
            async with request as reply:
                await self._check(reply)
                finished = False
                async for event in _events(reply):
                    if error := event.get("error"):
                        raise RequestFailed(_message_of(error))
                    finished |= any(each.get("finish_reason") for each in event["choices"])
                    yield _chunk(event, reply.headers)
        if not finished:
            raise RequestFailed("The stream ended before the answer did.")

    async def _get(self, path: str) -> Any:
        reply = await self._http.get(path, timeout=_ASK_TIMEOUT)
        await self._check(reply)
        return reply.json()

    async def _check(self, reply: httpx.Response) -> None:
        if reply.is_success:
            return
        await reply.aread()
        try:
            content = reply.json()
            reason = _message_of(content.get("error", content))
        except (ValueError, AttributeError):
            reason = reply.reason_phrase
        hint = " Give --api-key, or KVRELAY_API_KEY." if reply.status_code == 401 else ""
        raise RequestFailed(f"{reply.url}: {reply.status_code} {reason}{hint}", reply.status_code)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except httpx.ConnectError as error:
            raise RequestFailed(f"Cannot connect to {self.url}: {error}.") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RequestFailed(f"{self.url}: {str(error) or type(error).__name__}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(f"{self.url} did not answer in OpenAI's format.") from error


async def _events(reply: httpx.Response) -> AsyncGenerator[Json, None]:
    # httpx's own lines also end at U+2028 and others, which some servers leave unescaped.
    rest = b""
    async for data in reply.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() != b"[DONE]":
                yield json.loads(value)


def _chunk(event: Json, headers: Mapping[str, str]) -> Chunk:
    if progress := event.get("prompt_progress"):
        return Chunk("", has_token=False, usage=None, headers=headers, progress=progress)
    text = ""
    has_token = False
    for choice in event["choices"]:
        delta = choice.get("delta") or {}
        text = (
            delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content") or ""
        )
        # A special token, or a part of a character, comes with no text.
        has_token = bool(text) or not (delta.get("role") or choice.get("finish_reason"))
    return Chunk(text, has_token, event.get("usage"), headers)


def _message_of(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:500]
