"""The public gRPC front."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeAlias

import grpc

from kvrelay.internal import rpc
from kvrelay.v1 import inference_pb2, inference_pb2_grpc
from kvrelay.v1.inference_pb2 import GenerateRequest, GenerateResponse
from router.errors import ApiError
from router.report import report_refusal
from router.request import Arrival, Options, Prompt
from router.service import Generation, Service

SERVICE_NAME = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name

Context: TypeAlias = "grpc.aio.ServicerContext[GenerateRequest, GenerateResponse]"


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, server: grpc.aio.Server) -> None:
        inference_pb2_grpc.add_InferenceServicer_to_server(self, server)

    async def Generate(self, request: GenerateRequest, context: Context) -> None:  # type: ignore[override]
        arrival, generation = Arrival.with_headers(rpc.headers(context)), None
        try:
            with self._service.admit() as count:
                count(size := request.ByteSize())
                async with self._service.admission.turn_to_read(size):
                    prompt, options = _prompt(request), _options(request)
                    generation = await self._service.accept(arrival, prompt, options)
                await rpc.write_all(context, _responses(generation, context))
        except ApiError as error:
            if generation is None:
                report_refusal(self._service.metrics, arrival, error)
            headers = arrival.headers | error.headers
            await context.abort(error.grpc_status, str(error), tuple(headers.items()))


def _prompt(request: GenerateRequest) -> Prompt:
    return list(request.tokens.ids) if request.HasField("tokens") else request.text


def _options(request: GenerateRequest) -> Options:
    fields = {field.name: value for field, value in request.options.ListFields()}
    return Options.parse({**fields, "stop": list(request.options.stop), "model": request.model})


async def _responses(
    generation: Generation, context: Context
) -> AsyncGenerator[GenerateResponse, None]:
    started = False
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            if not started:
                await context.send_initial_metadata(tuple(generation.headers.items()))
                started = True
            response = GenerateResponse(
                text=delta.text,
                token_ids=delta.token_ids,
                logprobs=delta.logprobs,
                finish_reason=delta.finish_reason,
            )
            if delta.finish_reason:
                response.usage.prompt_tokens = generation.prompt_tokens
                response.usage.completion_tokens = generation.completion_tokens
                response.usage.cached_tokens = generation.cached_tokens
            yield response
