"""whisper-tiny in real processes, through the `openai` package."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import openai
import pytest
from transformers import WhisperTokenizer

from launcher.processes.ports import reserved_port
from router.media.sound import Recording, read_sound
from tests.speech.models import RATE, features, load_oracle, silence, wav
from tests.support.metrics import Scrape
from tests.support.serve import KVRELAY, STATUS_SECONDS, launch, router, serve
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

WHISPER = "openai/whisper-tiny"
RECORDINGS = Path(__file__).parent / "recordings"
ENGLISH = RECORDINGS / "ferry.ogg"
GERMAN = RECORDINGS / "wetter.ogg"


def samples_of(path):
    blocks = read_sound(Recording(path=path), max_seconds=60)
    return (np.concatenate(list(blocks)) * 32768).astype(np.int16)


def client_of(mesh):
    return openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="none", http_client=mesh.http)


def long_recording(repeats):
    """The English recording again and again. Returns it with the seconds of one repeat."""
    once = np.concatenate([samples_of(ENGLISH), silence(1.5)])
    return wav(*[once] * repeats), len(once) / RATE


@pytest.fixture(scope="module")
def oracle():
    model = load_oracle(WHISPER)
    tokenizer = WhisperTokenizer.from_pretrained(WHISPER)

    def text(path, prompt="", **options):
        if prompt:
            options["prompt_ids"] = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        tokens = model.generate(features(samples_of(path)), **options)[0]
        return tokenizer.decode(tokens, skip_special_tokens=True).strip()

    return text


@pytest.fixture(scope="class")
def client(quick_model):
    """With default flags, beside a model that generates."""
    with serve(quick_model, WHISPER) as mesh:
        assert mesh.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).is_success
        yield client_of(mesh)


class TestServe:
    def test_it_gives_transformers_greedy_text(self, client, oracle):
        def text(path, **fields):
            return client.audio.transcriptions.create(model=WHISPER, file=path, **fields).text

        assert "ferry" in text(ENGLISH)
        assert text(ENGLISH) == oracle(ENGLISH)
        assert text(GERMAN) == oracle(GERMAN)
        prompt = "no capitals here and no stops"
        assert text(ENGLISH, prompt=prompt) == oracle(ENGLISH, prompt) != oracle(ENGLISH)
        timed = text(ENGLISH, response_format="verbose_json")
        assert timed == oracle(ENGLISH, return_timestamps=True)

    def test_it_detects_and_translates(self, client, oracle):
        asked = {"model": WHISPER, "file": GERMAN}
        verbose = client.audio.transcriptions.create(**asked, response_format="verbose_json")
        assert verbose.language == "german"
        translation = client.audio.translations.create(**asked).text
        assert translation == oracle(GERMAN, task="translate") != oracle(GERMAN)

    def test_a_long_recording_loses_nothing_and_keeps_time(self, client):
        file, period = long_recording(7)
        reply = client.audio.transcriptions.create(
            model=WHISPER, file=file, response_format="verbose_json"
        )
        starts = [each.start for each in reply.segments if "harbor" in each.text.lower()]
        assert starts == pytest.approx([period * index for index in range(7)], abs=2)
        assert reply.text.count("lighthouse") == 7

    def test_a_quiet_room_gives_empty_text(self, client):
        """A fan starts in it, so only the model can tell that nobody speaks."""
        noise = np.random.default_rng(0).normal(0, 4, 8 * RATE)
        noise[3 * RATE :] *= 4
        reply = client.audio.transcriptions.with_raw_response.create(
            model=WHISPER, file=wav(noise.astype(np.int16))
        )
        assert "x-kvrelay-decode" in reply.headers and reply.parse().text == ""


def test_a_transcription_outlives_a_killed_node_of_either_kind():
    file, _ = long_recording(14)
    with ExitStack() as stack:
        nodes = {}
        for role in ("prefill", "decode", "decode"):
            port = stack.enter_context(reserved_port("127.0.0.1"))
            words = role, WHISPER, f"--port={port}", "--dtype=float32", "--no-pin-threads"
            nodes[f"127.0.0.1:{port}"] = stack.enter_context(launch(*words))
        prefill, *decodes = nodes
        mesh = stack.enter_context(router(WHISPER, [prefill], decodes, watched=[*nodes.values()]))

        pool = stack.enter_context(ThreadPoolExecutor(1))

        def transcribe():
            client = client_of(mesh).with_options(max_retries=0)
            return client.audio.transcriptions.create(model=WHISPER, file=file).text

        def with_several_pieces(role):
            of_role = (node for node in mesh.nodes() if node["role"] == role)
            return [node["address"] for node in of_role if node["running"] + node["waiting"] > 1]

        def resumptions():
            return Scrape(mesh.http.get("/metrics").text).sum("kvrelay_resumptions_total")

        expected = transcribe()
        for role in ("decode", "prefill"):
            time.sleep(STATUS_SECONDS)
            before = resumptions()
            request = pool.submit(transcribe)
            address, *_ = wait_for(partial(with_several_pieces, role))
            nodes[address].kill()
            assert request.result() == expected
            assert resumptions() > before


def test_the_doctor_sizes_it():
    report = subprocess.check_output([*KVRELAY, "doctor", WHISPER], text=True)
    assert "transcribes 99 languages" in report and "for each piece of 30 s" in report
