"""One model with its nodes: checks a request for it, and sets up the answer."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from router.answers.encoding import Encoding
from router.answers.generation import Choice, Generation
from router.answers.output import OutputProcessor
from router.answers.transcription import Transcription
from router.errors import PicturesNotTaken
from router.lineup import Listing, ModelState
from router.media.downloads import Downloads
from router.media.pauses import read_pieces
from router.media.pictures import PictureReader, PicturesPending
from router.media.sound import Recording
from router.mesh.dispatch.dispatch import Dispatch
from router.mesh.dispatch.encode import EncodeDispatch, Rows
from router.mesh.dispatch.route_finder import RouteFinder
from router.mesh.dispatch.speech import SpeechDispatch
from router.mesh.nodes.registry import Registry
from router.mesh.routing.candidate import Rules
from router.model.preparation import EncodeReader, Reader, prepare, prepare_inputs, with_grammar
from router.model.preprocessing import as_choice, prompt_tail
from router.model.served_model import Model
from router.requests.admission import Ticket
from router.requests.chat import Chat
from router.requests.request import ValidRequest
from router.requests.transcription import TranscribeOptions
from router.telemetry.encode_report import EncodeReport
from router.telemetry.metrics import Metrics
from router.telemetry.report import Report
from router.telemetry.speech_report import SpeechReport
from router.work.workers import HELPER_BYTES, Workers

T = TypeVar("T")

MAX_CHOICES = 1024  # prompts times n
_PIECE_BYTES = 2 << 20  # of 30 s of sound, and about as much for its states
_QUICK_VALUES = 8192  # of embeddings, which take about a millisecond to write


class Deployment:
    """A request stays with the deployment on which it began, whatever becomes of the name."""

    def __init__(
        self,
        listing: Listing,
        model: Model,
        registry: Registry,
        metrics: Metrics,
        workers: Workers,
        picture_models: Callable[[], list[str]],
    ) -> None:
        """`picture_models` names the router's models that take pictures."""
        self.listing = listing
        self.model = model
        self.registry = registry
        self.metrics = metrics
        self.workers = workers
        self.created = int(time.time())
        self.tickets: set[Ticket] = set()  # of its open requests
        self.open_requests = 0  # those of them that need its nodes
        self.last_used = 0.0  # by time.monotonic()
        settings = listing.settings
        self._settings = settings
        self._picture_models = picture_models
        rules = Rules(
            settings.disaggregate,
            settings.policy,
            settings.max_stall_ms / 1000,
            settings.ttft_slo,
            settings.max_prefill_chain,
        )
        self._routes = RouteFinder(registry, rules)

    @property
    def names(self) -> tuple[str, ...]:
        """What a request's `model` may be, to come here."""
        return self.model.all_names

    @property
    def state(self) -> ModelState:
        return self.listing.hold or ("ready" if self.registry.can_serve else "down")

    @contextmanager
    def serving(self, ticket: Ticket, *, on_nodes: bool) -> Iterator[None]:
        """Counts a request as open for the block. One that is `on_nodes` keeps them loaded."""
        self.tickets.add(ticket)
        self.open_requests += on_nodes
        try:
            yield
        finally:
            self.tickets.discard(ticket)
            if on_nodes:
                self.open_requests -= 1
                self.last_used = time.monotonic()

    def context_limit(self) -> int | None:
        """Returns the most tokens in a sequence. With no node to serve, it is the model's own."""
        served = self.registry.longest_sequence() or self.model.max_positions
        return min(filter(None, [served, self._settings.max_model_len]), default=None)

    async def run(self, ticket: Ticket, size: int, function: Callable[[Model], T]) -> T:
        """Returns `function(model)`, which reads a request of `size` bytes, and must pickle."""
        return await self.workers.run_on_model(ticket.key, size, self.listing.key, function)

    async def run_with_pictures(self, ticket: Ticket, size: int, function: Callable[..., T]) -> T:
        """Returns `function(model, pictures=reader)`, for a request that may have pictures.

        It runs twice if they must first be fetched, or if so small a request is read in a thread.
        """
        max_bytes = ticket.max_picture_bytes
        reader = PictureReader(max_bytes, downloads={} if size >= HELPER_BYTES else None)
        try:
            return await self.run(ticket, size, partial(function, pictures=reader))
        except PicturesNotTaken as error:
            able = " or ".join(map(repr, self._picture_models()))
            advice = f"Use {able}." if able else "No model here takes any."
            raise PicturesNotTaken(f"{error} {advice}", param=error.param) from None
        except PicturesPending as pending:
            remote = pending.remote
        domains = self._settings.allowed_media_domains
        files = await Downloads(domains, max_bytes, ticket.add_derived_bytes).fetch(remote)
        size = max(size + sum(map(len, files.values())), HELPER_BYTES)
        reader = PictureReader(max_bytes, files)
        return await self.run(ticket, size, partial(function, pictures=reader))

    async def compute(self, ticket: Ticket, size: int, write: Callable[..., bytes]) -> bytes:
        """Returns the reply to a request that needs no node. `write` is run with pictures."""
        reply = await self.run_with_pictures(ticket, size, write)
        ticket.check_reply(len(reply))
        return reply

    async def accept(self, ticket: Ticket, size: int, read: Reader) -> Generation:
        """Prepares a request of `size` bytes, and returns its answer, which starts when read."""
        limit = self.context_limit()
        if limit is None:
            self.registry.check_serving()
        job = partial(
            prepare,
            read=read,
            arrival=ticket.arrival,
            limit=limit or 0,
            max_choices=min(MAX_CHOICES, self._settings.max_concurrent_requests),
            large=size >= HELPER_BYTES,
        )
        prepared = await self.run_with_pictures(ticket, size, job)
        if prepared.lacks_grammar:
            compile_grammar = partial(with_grammar, self.model, prepared)
            prepared = await self.workers.grammars.run(ticket.key, compile_grammar)
        self.registry.check_expected(1, prepared.requests[0].adapter)
        choices: list[Choice] = []
        for request in prepared.requests:
            for choice in range(request.options.n):
                index = len(choices)
                if index:
                    await asyncio.sleep(0)  # a choice's parser takes long to set up for many tools
                derived = as_choice(request, choice, index)
                choices.append(self._choice(prepared.chat, derived, index))
        return Generation(choices, self.model.tokenizer, ticket)

    async def accept_inputs(self, ticket: Ticket, size: int, read: EncodeReader) -> Encoding:
        """Prepares a request to embed or to score, in the same way."""
        assert self.model.encoder
        limit = self.context_limit()
        if limit is None:
            self.registry.check_serving()
        job = partial(prepare_inputs, read=read, limit=limit or 0)
        options, inputs = await self.run(ticket, size, job)
        ticket.add_derived_bytes(inputs.nbytes)  # a query is repeated for each document
        dispatch = EncodeDispatch(
            ticket.arrival, inputs, options.priority, self._routes, self.metrics.count_resumption
        )
        report = EncodeReport(self.metrics, dispatch)
        return Encoding(options, self.model.encoder.spec, dispatch, report)

    async def encode(
        self, ticket: Ticket, encoding: Encoding, write: Callable[[Encoding, Rows], bytes]
    ) -> bytes:
        """Has the nodes compute the inputs, and returns the reply that `write` makes."""
        rows = await encoding.rows()
        if rows.size <= _QUICK_VALUES:  # so a query does not wait behind an ingest's reply
            return write(encoding, rows)
        return await self.workers.replies.run(ticket.key, partial(write, encoding, rows))

    def accept_recording(
        self, ticket: Ticket, options: TranscribeOptions, recording: Recording
    ) -> Transcription:
        """Checks a request to transcribe, and returns its answer, which starts when read."""
        transcriber = self.model.transcriber
        assert transcriber
        request = transcriber.request_for(options)
        ticket.add_derived_bytes(_PIECE_BYTES)
        cut = partial(read_pieces, recording, self._settings.max_audio_duration)
        dispatch = SpeechDispatch(
            ticket.arrival, options.priority, self._routes, self.metrics.count_resumption
        )
        report = SpeechReport(self.metrics, dispatch)
        pieces = self.workers.stream(ticket.key, recording.size, cut)
        return Transcription(transcriber, request, pieces, dispatch, report)

    def _choice(self, prompt: Chat | None, request: ValidRequest, index: int) -> Choice:
        model = self.model
        parser = None
        if isinstance(prompt, Chat):
            constrained = bool(request.options.structured_outputs)
            tail = prompt_tail(model, request)
            parser = model.dialect.parser(tail, prompt.tool_use(), constrained=constrained)
        markers = model.dialect.marker_ids if parser else frozenset()
        output = OutputProcessor(model.tokenizer, request, index, parser, markers)
        dispatch = Dispatch(request, self._routes, self.metrics.count_resumption)
        report = Report(self.metrics, request, dispatch.first_token)
        return Choice(request, dispatch, output, report)
