"""The calls of kvrelay.v1.Inference."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message

from kvrelay.internal.net import rpc
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from router.answers.generation import Generation
from router.api.grpc.messages import read_options, read_prompt, response, usage
from router.errors import ApiError
from router.requests.request import Arrival
from router.service import Service
from router.telemetry.report import as_api_error, report_refusal

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_Request = pb.GenerateRequest | pb.ChatRequest


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, server: grpc.aio.Server) -> None:
        inference_pb2_grpc.add_InferenceServicer_to_server(self, server)

    async def Generate(self, request: _Request, context: Context) -> None:  # type: ignore[override]
        async with self._admitted(request, context) as arrival:
            generation = await self._accept(arrival, request)
            await rpc.write_all(context, _responses(generation, context))

    async def GenerateWhole(self, request: _Request, context: Context) -> pb.Completion:
        async with self._admitted(request, context) as arrival:
            generation = await self._accept(arrival, request)
            choices = [response(answer, generation) for answer in await generation.answers()]
            await context.send_initial_metadata(tuple(generation.headers.items()))
            return pb.Completion(choices=choices, usage=usage(generation))

    Chat = Generate  # type: ignore[assignment]
    ChatWhole = GenerateWhole

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenIds:
        special = request.add_special_tokens if request.HasField("add_special_tokens") else None
        async with self._admitted(request, context) as arrival, self._reading(arrival, request):
            ids = await self._service.tokenize(request.model, read_prompt(request), special)
            return pb.TokenIds(ids=ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._admitted(request, context) as arrival, self._reading(arrival, request):
            text = await self._service.detokenize(request.model, list(request.token_ids))
            return pb.DetokenizeResponse(text=text)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        model = self._service.model
        limit = self._service.context_limit() or 0
        return pb.ListModelsResponse(
            models=[pb.ServedModel(id=n, root=model.root, max_model_len=limit) for n in model.names]
        )

    async def _accept(self, arrival: Arrival, request: _Request) -> Generation:
        async with self._reading(arrival, request):
            options = read_options(request)
            return await self._service.accept(arrival, [read_prompt(request)], options)

    @asynccontextmanager
    async def _admitted(self, request: Message, context: Context) -> AsyncIterator[Arrival]:
        """Holds the call's place among the open requests, and gives an error its status."""
        arrival = Arrival.with_headers(rpc.headers(context))
        admitted = False
        try:
            with self._service.admit() as count:
                count(request.ByteSize())
                admitted = True
                yield arrival
        except Exception as cause:  # grpcio would answer UNKNOWN, with the exception's text
            error = as_api_error(arrival, cause)
            if not admitted:
                report_refusal(self._service.metrics, arrival, error)
            headers = arrival.headers | error.headers
            await context.abort(error.grpc_status, _details(error), tuple(headers.items()))

    @asynccontextmanager
    async def _reading(self, arrival: Arrival, request: Message) -> AsyncIterator[None]:
        """Waits for the call's turn to be parsed, and reports a refusal from inside the block."""
        try:
            async with self._service.admission.parsing_turn(request.ByteSize()):
                yield
        except Exception as cause:
            error = as_api_error(arrival, cause)
            report_refusal(self._service.metrics, arrival, error)
            raise error from None


def _details(error: ApiError) -> str:
    """Returns the error's text, cut short.

    It travels percent-encoded in a trailer. Past 8 KiB, clients report only that it is too large.
    """
    return str(error).encode()[:2000].decode(errors="ignore")


async def _responses(
    generation: Generation, context: Context
) -> AsyncGenerator[pb.GenerateResponse, None]:
    started = False
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            if not started:
                await context.send_initial_metadata(tuple(generation.headers.items()))
                started = True
            yield response(delta, generation)
