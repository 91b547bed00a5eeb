"""The client that blocks."""

from collections.abc import Generator, Sequence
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

Stream = Generator[pb.GenerateResponse, None, None]


class Client:
    """Calls a router's gRPC port. Threads may share one. Failures are KvrelayErrors.

    `tls` is true to trust the system's authorities, or the file of the one to trust. `timeout` is
    in seconds, for a whole call. Closing a stream cancels its request.
    """

    def __init__(
        self,
        address: str = "localhost:8001",
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        check_address(address)
        if secure := credentials(tls):
            self._channel = grpc.secure_channel(address, secure, CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)
        self._options = partial(call_options, api_key)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.Completion:
        request = requests.generate_request(prompt, options)
        with typed_errors():
            return self._stub.GenerateWhole(request, **self._options(timeout))

    def generate_stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Stream:
        request = requests.generate_request(prompt, options)
        return self._stream(self._stub.Generate, request, timeout)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> pb.Completion:
        request = requests.chat_request(messages, options)
        with typed_errors():
            return self._stub.ChatWhole(request, **self._options(timeout))

    def chat_stream(
        self,
        messages: Sequence[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        return self._stream(self._stub.Chat, requests.chat_request(messages, options), timeout)

    def embed(
        self,
        inputs: str | Sequence[Prompt],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> pb.EmbedResponse:
        request = requests.embed_request(inputs, options)
        with typed_errors():
            return self._stub.Embed(request, **self._options(timeout))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> pb.RerankResponse:
        request = requests.rerank_request(query, documents, options)
        with typed_errors():
            return self._stub.Rerank(request, **self._options(timeout))

    def transcribe(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[TranscribeOptions]
    ) -> pb.Transcript:
        return transcripts.joined(list(self.transcribe_stream(audio, timeout=timeout, **options)))

    def transcribe_stream(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[TranscribeOptions]
    ) -> Generator[pb.Transcript, None, None]:
        with transcripts.open_audio(audio) as file:
            parts = transcripts.parts(file, options)
            yield from self._stream(self._stub.TranscribeStream, parts, timeout)

    def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        request = requests.tokenize_request(prompt, options)
        with typed_errors():
            return list(self._stub.Tokenize(request, **self._options(timeout)).ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids)
        with typed_errors():
            return self._stub.Detokenize(request, **self._options(timeout)).text

    def models(self, *, timeout: float | None = None) -> list[pb.ServedModel]:
        with typed_errors():
            reply = self._stub.ListModels(pb.ListModelsRequest(), **self._options(timeout))
        return list(reply.models)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(
        self, method: Any, request: object, timeout: float | None
    ) -> Generator[Any, None, None]:
        call = method(request, **self._options(timeout))
        try:
            with typed_errors():
                yield from call
        finally:
            call.cancel()
