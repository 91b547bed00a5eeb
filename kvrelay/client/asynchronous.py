"""The client for asyncio."""

# A timeout here is gRPC's deadline, which the server sees too.
# ruff: noqa: ASYNC109

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from kvrelay.client import requests, transcripts
from kvrelay.client.connection import (
    CHANNEL_OPTIONS,
    call_options,
    check_address,
    credentials,
    typed_errors,
)
from kvrelay.client.requests import (
    ChatOptions,
    EmbedOptions,
    Message,
    Options,
    Prompt,
    RerankOptions,
)
from kvrelay.client.transcripts import Audio, TranscribeOptions
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceStub

Stream = AsyncGenerator[pb.GenerateResponse, None]


class AsyncClient:
    """Like Client. Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = "localhost:8001",
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        check_address(address)
        if secure := credentials(tls):
            self._channel = grpc.aio.secure_channel(address, secure, CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)
        self._options = partial(call_options, api_key)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.Completion:
        request = requests.generate_request(prompt, options)
        with typed_errors():
            return await self._stub.GenerateWhole(request, **self._options(timeout))

    def generate_stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Stream:
        request = requests.generate_request(prompt, options)
        return self._stream(self._stub.Generate, request, timeout)

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> pb.Completion:
        request = requests.chat_request(messages, options)
        with typed_errors():
            return await self._stub.ChatWhole(request, **self._options(timeout))

    def chat_stream(
        self,
        messages: Sequence[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        return self._stream(self._stub.Chat, requests.chat_request(messages, options), timeout)

    async def embed(
        self,
        inputs: str | Sequence[Prompt],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> pb.EmbedResponse:
        request = requests.embed_request(inputs, options)
        with typed_errors():
            return await self._stub.Embed(request, **self._options(timeout))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> pb.RerankResponse:
        request = requests.rerank_request(query, documents, options)
        with typed_errors():
            return await self._stub.Rerank(request, **self._options(timeout))

    async def transcribe(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[TranscribeOptions]
    ) -> pb.Transcript:
        messages = self.transcribe_stream(audio, timeout=timeout, **options)
        return transcripts.joined([message async for message in messages])

    async def transcribe_stream(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[TranscribeOptions]
    ) -> AsyncGenerator[pb.Transcript, None]:
        with transcripts.open_audio(audio) as file:
            parts = transcripts.parts(file, options)
            async with aclosing(
                self._stream(self._stub.TranscribeStream, parts, timeout)
            ) as stream:
                async for message in stream:
                    yield message

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        request = requests.tokenize_request(prompt, options)
        with typed_errors():
            return list((await self._stub.Tokenize(request, **self._options(timeout))).ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids)
        with typed_errors():
            return (await self._stub.Detokenize(request, **self._options(timeout))).text

    async def models(self, *, timeout: float | None = None) -> list[pb.ServedModel]:
        with typed_errors():
            reply = await self._stub.ListModels(pb.ListModelsRequest(), **self._options(timeout))
        return list(reply.models)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(
        self, method: Any, request: object, timeout: float | None
    ) -> AsyncGenerator[Any, None]:
        call = method(request, **self._options(timeout))
        try:
            with typed_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()
