"""A router and real nodes of a random Whisper, in one process. A script may replace the output."""

import asyncio
from contextlib import AsyncExitStack

import grpc
import openai
import pytest

import kvrelay
from decode_node.settings import DecodeSettings
from decode_node.speech import SpeechDecoderNode
from engine.loading.speech import load_whisper
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvrelay.v1.inference_pb2 import TranscribeRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay.v1.prefill_pb2 import KV_DTYPE_FLOAT32
from kvrelay.v1.speech_pb2 import DecodePieceRequest, DecodePieceResponse, EncoderStates, PieceCall
from kvrelay.v1.speech_pb2_grpc import SpeechDecoderStub
from prefill_node.settings import PrefillSettings
from prefill_node.speech import SpeechEncoderNode
from router.model.served_model import Model
from router.settings import RouterSettings
from tests.router.conftest import Rig, events, refusal
from tests.speech.models import FIRST_TIMESTAMP, RATE, babble, silence, wav
from tests.support.scripted import until

Code = grpc.StatusCode
SHORT = wav(babble(4))


def long_recording(pieces):
    return wav(*[babble(25), silence(0.6)] * pieces)


class Decoder(SpeechDecoderNode):
    script = None  # an async function from a request to the fields of its reply

    async def DecodePiece(self, request, context):
        self.requests.append(request)
        if not self.script:
            return await super().DecodePiece(request, context)
        usual = {"language": request.language or "de", "finish_reason": FINISH_REASON_STOP}
        return DecodePieceResponse(**usual | await self.script(request))


class SpeechRig(Rig):
    async def add_real(self, role, node):
        node.role = role
        node.stack = await self._stack.enter_async_context(AsyncExitStack())
        node.address = await node.stack.enter_async_context(node.serving("127.0.0.1", 0))
        node.requests = []
        self.nodes.append(node)
        return node

    def say(self, *outputs, **fields):
        """Scripts the replies in turn, and repeats the last. A number in one is a time."""
        left = list(outputs)

        async def script(request):
            output = left.pop(0) if len(left) > 1 else left[0]
            return {"token_ids": self.tokens(output), **fields}

        self.decoder.script = script

    def tokens(self, output):
        parts = [output] if isinstance(output, str) else output
        return [
            token
            for part in parts
            for token in (
                self.model.encode(part)
                if isinstance(part, str)
                else [FIRST_TIMESTAMP + round(50 * part)]
            )
        ]

    async def upload(self, file=SHORT, route="transcriptions", **fields):
        return await self.http.post(f"/v1/audio/{route}", files={"file": file}, data=fields)

    async def transcribe(self, file=SHORT, **fields):
        return await self.sdk.audio.transcriptions.create(model="tiny", file=file, **fields)


@pytest.fixture(scope="module")
def loaded(whisper_folder):
    flags = {"model": str(whisper_folder), "dtype": "float32", "pin_threads": False}
    router = Model.load(RouterSettings(model=str(whisper_folder), served_model_name=("tiny",)))
    return router, load_whisper(PrefillSettings(**flags)), load_whisper(DecodeSettings(**flags), 3)


@pytest.fixture
async def unstarted(loaded):
    router, encoder, decoder = loaded
    async with AsyncExitStack() as stack:
        rig = SpeechRig(router, stack)
        prefill = SpeechEncoderNode(encoder, PrefillSettings(model=""))
        rig.encoder = await rig.add_real("prefill", prefill)
        rig.decoder = await rig.add_real("decode", Decoder(decoder, DecodeSettings(model="")))
        yield rig


@pytest.fixture
async def rig(unstarted):
    await unstarted.start()
    return unstarted


async def test_a_decode_node_alone_gives_the_same_text_and_both_are_counted(rig):
    remote = await rig.upload(seed=1)
    assert remote.headers["x-kvrelay-prefill"] == rig.encoder.address
    await rig.encoder.stack.aclose()
    local = await rig.upload(seed=1)
    assert local.headers["x-kvrelay-prefill"] == "local"
    assert local.json() == remote.json() and remote.json()["text"]
    assert remote.json()["usage"] == {"type": "duration", "seconds": 4}
    scrape = await rig.scrape()
    assert scrape.by("route", "kvrelay_routes_total") == {"local": 1, "remote": 1}
    assert scrape.sum("kvrelay_audio_seconds_total") == 8
    assert scrape.sum("vllm:prompt_tokens_total") == 400
    assert scrape.by("status", "kvrelay_model_requests_total") == {"200": 2}
    assert scrape.sum("vllm:num_requests_running") == scrape.sum("vllm:num_requests_waiting") == 0


async def test_every_format(rig):
    rig.say([0.5, " Eins <zwei>.", 1.5, 2, " Drei.", 9])
    verbose = await rig.transcribe(response_format="verbose_json")
    assert (verbose.text, verbose.language, verbose.duration) == ("Eins <zwei>. Drei.", "german", 4)
    assert [(each.id, each.start, each.end) for each in verbose.segments] == [
        (0, 0.5, 1.5),
        (1, 2, 4),
    ]
    assert await rig.transcribe(response_format="text") == "Eins <zwei>. Drei.\n"
    assert await rig.transcribe(response_format="srt") == (
        "1\n00:00:00,500 --> 00:00:01,500\nEins <zwei>.\n\n"
        "2\n00:00:02,000 --> 00:00:04,000\nDrei.\n\n"
    )
    assert await rig.transcribe(response_format="vtt") == (
        "WEBVTT\n\n00:00:00.500 --> 00:00:01.500\nEins &lt;zwei&gt;.\n\n"
        "00:00:02.000 --> 00:00:04.000\nDrei.\n\n"
    )
    assert [each.timestamps for each in rig.decoder.requests] == [True, False, True, True]


async def test_the_fields_reach_the_node(rig):
    rig.say(" One.")
    fields = {"language": "fr-CA", "temperature": "0.5", "seed": "7", "priority": "-2"}
    reply = await rig.upload(route="translations", prompt="x" * 99 + "<|de|>", **fields)
    assert reply.json()["text"] == "One."
    (request,) = rig.decoder.requests
    assert (request.language, request.temperature, request.seed) == ("fr", 0.5, 7)
    assert request.translate and request.call.priority == -2
    assert list(request.prompt_token_ids) == [
        token for letter in "x" * 13 + "<|de|>" for token in rig.model.encode(letter)
    ]


async def test_a_long_recording_streams_in_order_in_the_language_of_its_first_speech(rig):
    async def script(request):
        index = round(request.seed / RATE / 25.6)
        await asyncio.sleep(0.03 * (index % 2))
        if not index:
            return {"language": "fr", "token_ids": [50], "no_speech_prob": 0.9, "avg_logprob": -2}
        return {"token_ids": rig.tokens(f" {index}")}

    rig.decoder.script = script
    stream = await rig.transcribe(long_recording(7), stream=True, extra_body={"seed": 0})
    *deltas, done = [event async for event in stream]
    assert [each.delta for each in deltas] == ["1", " 2", " 3", " 4", " 5", " 6"]
    assert (done.type, done.text) == ("transcript.text.done", "1 2 3 4 5 6")
    assert [each.language for each in rig.decoder.requests] == ["", "", *["de"] * 5]


async def test_few_pieces_are_out_at_once_and_a_client_that_leaves_ends_them(rig):
    held = set()

    async def script(request):
        held.add(request.call.request_id)
        try:
            await asyncio.Event().wait()
        finally:
            held.remove(request.call.request_id)

    rig.decoder.script = script
    request = asyncio.create_task(rig.upload(long_recording(9), language="en"))
    await until(lambda: len(held) == 5)
    await asyncio.sleep(0.3)
    assert len(rig.decoder.requests) == 5
    request.cancel()
    await until(lambda: not held)


async def test_an_unfinished_segment_is_heard_again(rig):
    rig.say([0, " One.", 1, 1.2, " Tw"], [0.2, " Two.", 2])
    reply = await rig.transcribe(response_format="verbose_json")
    times = [(each.start, each.end, each.text) for each in reply.segments]
    assert times == [(0, 1, "One."), (1.2, 3, " Two.")]
    rig.say([0, " A", 0.02, 0.02])  # a model that never gets on
    assert (await rig.transcribe(response_format="verbose_json")).text == "A A A A"


async def test_only_greedy_output_that_loops_is_drawn_again(rig):
    rig.say(" la" * 30, " Fine.", finish_reason=FINISH_REASON_LENGTH)
    assert (await rig.transcribe()).text == "Fine."
    rig.say(" la" * 30)
    await rig.transcribe()
    rig.say(" la" * 30, finish_reason=FINISH_REASON_LENGTH)
    await rig.transcribe(temperature=1)
    assert [each.temperature for each in rig.decoder.requests] == pytest.approx([0, 0.4, 0, 1])


async def test_silence_gives_empty_text_and_needs_no_node(rig):
    quiet = wav(silence(45))
    assert (await rig.transcribe(quiet)).text == ""
    assert await rig.transcribe(quiet, response_format="srt") == ""
    verbose = await rig.transcribe(quiet, response_format="verbose_json")
    assert (verbose.segments, verbose.duration) == ([], 45)
    done = {"type": "transcript.text.done", "text": ""}
    assert events(await rig.upload(quiet, stream="true")) == [done, "[DONE]"]
    assert not rig.decoder.requests


async def test_words_that_the_model_takes_for_noise_are_dropped(rig):
    sentence = " The ferry leaves the harbor at nine."
    for words, no_speech_prob, avg_logprob, is_kept in [
        (sentence, 0.7, -1.1, False),
        (sentence, 0.5, -1.1, True),
        (sentence, 0.9, -0.5, True),
        (" Thank you.", 0.9, -0.5, False),
        (" Thank you.", 0.7, -0.5, True),
    ]:
        rig.say(words, no_speech_prob=no_speech_prob, avg_logprob=avg_logprob)
        assert bool((await rig.transcribe()).text) == is_kept


async def test_bad_requests_are_refused_by_name(rig):
    for fields, named in [
        ({"language": "klingon"}, "It knows de, en, fr"),
        ({"temperature": "nan"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "stream"),
        ({"timestamp_granularities[]": ["word", "segment"]}, "timestamp_granularities"),
        ({"file": b"no sound"}, "The file"),
        ({"file": b"no sound", "stream": "true"}, "The file"),
    ]:
        assert named in refusal(await rig.upload(**fields))
    assert "'tiny'" in refusal(await rig.upload(model="whisper-1"), 404)
    assert "generate text" in refusal(await rig.complete())
    assert not rig.decoder.requests


async def test_a_stream_that_loses_its_last_decode_node_ends_in_an_error(rig):
    async def script(request):
        if len(rig.decoder.requests) > 1:
            await asyncio.Event().wait()
        return {"token_ids": rig.tokens(" One.")}

    rig.decoder.script = script
    stream = await rig.transcribe(long_recording(2), stream=True)
    assert (await anext(stream)).delta == "One."
    await rig.decoder.stack.aclose()
    with pytest.raises(openai.APIError, match="No decode node"):
        await anext(stream)


async def test_grpc_and_the_clients(unstarted, tmp_path):
    rig = unstarted
    await rig.start(api_key=("secret",), max_body_bytes=1 << 20)
    address = rig.endpoints.grpc_address
    rig.say([0, " Eins.", 2])
    path = tmp_path / "long.wav"
    path.write_bytes(long_recording(2))  # which is larger than a message may be
    async with kvrelay.AsyncClient(address, api_key="secret") as client:
        whole = await client.transcribe(path, timestamps=True)
        with pytest.raises(kvrelay.KvrelayError, match="INVALID_ARGUMENT: language"):
            await client.transcribe(SHORT, language="xx")
    assert (whole.text, whole.language, whole.duration) == ("Eins. Eins.", "de", 51.2)
    assert [each.start for each in whole.segments] == pytest.approx([0, 25.3], abs=0.3)
    with kvrelay.Client(address, api_key="secret") as client:
        assert (await asyncio.to_thread(client.transcribe, SHORT)).text == "Eins."
    async with open_channel(address) as channel:
        request = TranscribeRequest(audio=SHORT)
        key = [("authorization", "Bearer secret")]
        assert (await InferenceStub(channel).Transcribe(request, metadata=key)).text == "Eins."
        assert await InferenceStub(channel).Transcribe(request).code() == Code.UNAUTHENTICATED


async def test_a_node_checks_its_calls_and_frees_cancelled_ones(unstarted):
    node = unstarted.decoder
    samples = babble(1).tobytes()
    damaged = EncoderStates(data=bytes(1500 * 32 * 4), dtype=KV_DTYPE_FLOAT32)
    async with open_channel(node.address) as channel:

        def call(**fields):
            usual = {"call": PieceCall(expected=node.identity)}
            return SpeechDecoderStub(channel).DecodePiece(DecodePieceRequest(**usual | fields))

        for fields, code in [
            ({"samples": samples, "call": PieceCall()}, Code.FAILED_PRECONDITION),
            ({}, Code.INVALID_ARGUMENT),
            ({"samples": samples * 31}, Code.INVALID_ARGUMENT),
            ({"samples": samples, "prompt_token_ids": [300]}, Code.INVALID_ARGUMENT),
            ({"samples": samples, "language": "xx"}, Code.INVALID_ARGUMENT),
            ({"states": EncoderStates(data=b"few")}, Code.INVALID_ARGUMENT),
            ({"states": damaged}, Code.DATA_LOSS),
        ]:
            assert await call(**fields).code() == code

        calls = [call(samples=samples) for _ in range(8)]  # it has three slots
        await until(lambda: node.load().running)
        for each in calls[:4]:
            each.cancel()
        replies = await asyncio.gather(*calls[4:])
        assert len({tuple(each.token_ids) for each in replies}) == 1
        assert not node.load().request_ids
