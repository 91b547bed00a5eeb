"""The calls of kvrelay.v1.Inference.

They take and give bytes. The generated servicer would parse each message on the event loop, before
it has been counted, and would buffer a reply where nothing counts it.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue

from kvrelay.internal.checkpoint.task import Task
from kvrelay.internal.net import rpc
from kvrelay.v1 import inference_pb2 as pb
from router.answers.encoding import Encoding
from router.answers.generation import Generation
from router.answers.transcription import Transcription
from router.api.grpc import encodings
from router.api.grpc.messages import read_options, read_prompt, response, usage
from router.api.grpc.transcripts import (
    read_message,
    read_parts,
    read_transcribe_options,
    write_transcript,
)
from router.api.grpc.wire import parse
from router.api.progress import stream_items
from router.deployment import Deployment
from router.errors import ApiError, drop_tracebacks
from router.media.pictures import PictureReader
from router.media.sound import Recording
from router.model.preparation import with_pictures
from router.model.served_model import Model
from router.requests.admission import PIECE_BYTES, Ticket
from router.requests.encoding import EncodeOptions
from router.requests.options import Options
from router.requests.request import Arrival, Prompt
from router.requests.transcription import TranscribeOptions
from router.service import Service
from router.telemetry.report import as_api_error, report_refusal

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_RequestType = type[pb.GenerateRequest] | type[pb.ChatRequest]


class _Call:
    """One admitted call."""

    def __init__(self, service: Service, ticket: Ticket, raw: bytes, context: Context) -> None:
        self.accepted: Generation | Encoding | Transcription | None = None  # it reports the end
        self._service = service
        self._ticket = ticket
        self._raw = raw
        self._context = context

    async def stream(self, request_type: _RequestType) -> None:
        async with self._ticket.evictable():
            generation = await self._accept(request_type)
            started = False
            async with aclosing(stream_items(generation)) as items:
                async for item in items:
                    if not started:
                        await self._context.send_initial_metadata(tuple(generation.headers.items()))
                        started = True
                    if isinstance(item, pb.PromptProgress):
                        message = pb.GenerateResponse(prompt_progress=item)
                    else:
                        message = response(item, generation)
                    await self._write(message.SerializeToString())

    async def whole(self, request_type: _RequestType) -> None:
        def write() -> bytes:
            choices = [response(answer, generation) for answer in answers]
            return pb.Completion(choices=choices, usage=usage(generation)).SerializeToString()

        async with self._ticket.evictable():
            generation = await self._accept(request_type)
            answers = await generation.answers()
            if generation.options.top_logprobs is None and not generation.options.echo:
                reply = write()
            else:
                reply = await self._service.workers.replies.run(self._ticket.key, write)
        answers.clear()  # the client may take long to read
        await self._context.send_initial_metadata(tuple(generation.headers.items()))
        await self._write_whole(reply)

    async def encode(self, task: Task, read_message: Callable[[bytes], EncodeOptions]) -> None:
        async with self._ticket.evictable():
            deployment = await self._deployment(task)
            read = partial(read_message, self._raw)
            self.accepted = await deployment.accept_inputs(self._ticket, len(self._raw), read)
            reply = await deployment.encode(self._ticket, self.accepted, encodings.write_reply)
        await self._context.send_initial_metadata(tuple(self.accepted.headers.items()))
        await self._write_whole(reply)

    async def transcribe(self) -> None:
        async with self._ticket.evictable():
            request = read_message(self._raw)
            options = read_transcribe_options(request)
            transcription = await self._accept_recording(options, Recording(request.audio))
            segments = [segment async for segment in transcription.segments()]
        await self._context.send_initial_metadata(tuple(transcription.headers.items()))
        await self._write_whole(write_transcript(transcription, segments, last=True))

    async def transcribe_stream(self) -> None:
        async with self._ticket.evictable():
            upload = await read_parts(self._ticket, self._context)
            transcription = await self._accept_recording(*upload)
            await self._context.send_initial_metadata(tuple(transcription.headers.items()))
            async with aclosing(transcription.segments()) as segments:
                async for segment in segments:
                    await self._write(write_transcript(transcription, [segment], last=False))
        await self._write_whole(write_transcript(transcription, [], last=True))

    async def compute(self, write: Callable[..., bytes]) -> None:
        async with self._ticket.evictable():
            deployment = await self._deployment(None)
            job = partial(write, self._raw)
            reply = await deployment.compute(self._ticket, len(self._raw), job)
        await self._write_whole(reply)

    async def _deployment(self, task: Task | None) -> Deployment:
        return await self._service.deployment_for(self._ticket, self._raw, _read_model_name, task)

    async def _accept(self, request_type: _RequestType) -> Generation:
        deployment = await self._deployment("generate")
        read = partial(_read, request_type, self._raw)
        self.accepted = await deployment.accept(self._ticket, len(self._raw), read)
        return self.accepted

    async def _accept_recording(
        self, options: TranscribeOptions, recording: Recording
    ) -> Transcription:
        catalogue = self._service.catalogue
        deployment = await catalogue.acquire(self._ticket, options.model, "transcribe")
        self.accepted = deployment.accept_recording(self._ticket, options, recording)
        return self.accepted

    async def _write_whole(self, reply: bytes) -> None:
        """Sends a call's only message, and first lets go of its model, which may then be unloaded.

        Evicting the call would free nothing: grpcio keeps a message until it is read.
        """
        self._ticket.resources.close()
        await self._write(reply)

    async def _write(self, message: bytes) -> None:
        self._ticket.begin_wait()
        if len(message) <= PIECE_BYTES:
            await self._context.write(message)
        else:
            with self._ticket.holding_reply(len(message)):
                await self._context.write(message)
        self._ticket.end_wait()


class InferenceService:
    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, server: grpc.aio.Server) -> None:
        calls: dict[str, Callable[[_Call], Awaitable[None]]] = {
            "Generate": lambda call: call.stream(pb.GenerateRequest),
            "Chat": lambda call: call.stream(pb.ChatRequest),
            "GenerateWhole": lambda call: call.whole(pb.GenerateRequest),
            "ChatWhole": lambda call: call.whole(pb.ChatRequest),
            "Embed": lambda call: call.encode("embed", encodings.read_embed),
            "Rerank": lambda call: call.encode("score", encodings.read_rerank),
            "Transcribe": _Call.transcribe,
            "Tokenize": lambda call: call.compute(_tokenize),
            "Detokenize": lambda call: call.compute(_detokenize),
        }
        # On the wire, a single reply is a stream of one.
        handlers: dict[str, Any] = {
            name: grpc.unary_stream_rpc_method_handler(partial(self._serve, answer))
            for name, answer in calls.items()
        }
        handlers["TranscribeStream"] = grpc.stream_stream_rpc_method_handler(self._serve_parts)
        handlers["ListModels"] = grpc.unary_unary_rpc_method_handler(self._list_models)
        generic = grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
        server.add_generic_rpc_handlers([generic])

    async def _list_models(self, raw: bytes, context: Context) -> bytes:
        models = [
            pb.ServedModel(
                id=name, root=each.model.root_of(name), max_model_len=each.context_limit() or 0
            )
            for name, each in self._service.catalogue.by_name().items()
        ]
        return pb.ListModelsResponse(models=models).SerializeToString()

    async def _serve_parts(self, parts: object, context: Context) -> None:
        await self._serve(_Call.transcribe_stream, b"", context)  # it reads them itself

    async def _serve(
        self, answer: Callable[[_Call], Awaitable[None]], raw: bytes, context: Context
    ) -> None:
        """Holds the call's place among the open requests, and gives an error its status."""
        arrival = Arrival.with_headers(rpc.headers(context))
        call = None
        try:
            with self._service.admit(arrival) as ticket:
                ticket.add_body_bytes(len(raw))
                call = _Call(self._service, ticket, raw, context)
                await answer(call)
        except grpc.aio.InternalError:  # how a write that was blocked learns of a cancellation
            return
        except Exception as cause:  # grpcio would answer UNKNOWN, with the exception's text
            error = as_api_error(arrival, cause)
            drop_tracebacks(cause)
            if not (call and call.accepted):
                report_refusal(self._service.metrics, arrival, error)
            headers = arrival.headers | error.headers
            await context.abort(error.grpc_status, _details(error), tuple(headers.items()))


def _read_model_name(raw: bytes) -> str:
    """Returns a request's `model`, which in every one is field 1."""
    try:
        return StringValue.FromString(raw).value  # it skips the other fields
    except DecodeError:
        return ""  # the call's own parser says so


def _read(request_type: _RequestType, raw: bytes) -> tuple[Options, Sequence[Prompt]]:
    request: Any = parse(request_type, raw)
    return read_options(request), [read_prompt(request)]


def _tokenize(raw: bytes, model: Model, pictures: PictureReader) -> bytes:
    request = parse(pb.TokenizeRequest, raw)
    special = request.add_special_tokens if request.HasField("add_special_tokens") else None
    prompt = read_prompt(request)
    model.check_name(request.model)
    prompt = with_pictures(model, prompt, pictures)
    return pb.TokenIds(ids=model.encode(prompt, None, special)).SerializeToString()


def _detokenize(raw: bytes, model: Model, pictures: PictureReader) -> bytes:
    request = parse(pb.DetokenizeRequest, raw)
    model.check_name(request.model)
    return pb.DetokenizeResponse(text=model.decode(request.token_ids)).SerializeToString()


def _details(error: ApiError) -> str:
    """Returns the error's text, cut short.

    It travels percent-encoded in a trailer. Past 8 KiB, clients report only that it is too large.
    """
    return str(error).encode()[:2000].decode(errors="ignore")
