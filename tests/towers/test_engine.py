"""Random checkpoints against transformers: pixels, tower, static prefill and then decode steps."""

import itertools
import json
import shutil
from functools import partial

import pytest
import torch

from engine import full_pass
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import ZERO_STATE, Batch, Entry, SamplingParams, StateSlots
from engine.kv.static import StaticKv
from engine.loading.opened_model import OpenedModel
from engine.picture_pass import PicturePasses, embedded_ids, fill_decoder_inputs
from engine.settings import EngineSettings
from kvrelay.internal.scheduling.pictures import overlapping, rope_shift
from kvrelay.v1.prefill_pb2 import PromptPicture, Range
from tests.engine.harness import BUILDS, make_backend, slow_but
from tests.engine.weights.quantized import edit_tensors
from tests.towers.checkpoints import noise_picture
from tests.towers.families import CASES
from tests.towers.published import FORMS

PARTS = ["Compare\n", noise_picture(250, 130), " with ", noise_picture(75, 190), "\nplease."]
OUTPUT = [70, 71, 72, 73]


class PrefillSettings(EngineSettings):
    wants_tower = True


def open_model(folder, settings=PrefillSettings):
    return OpenedModel.of(settings(model=str(folder), dtype="float32"))


def place_pictures(processor, tokens, feature_id):
    """Says where the pictures of PARTS lie, as a router does."""
    rows = iter(index for index, token in enumerate(tokens) if token == feature_id)
    pictures = []
    for image in PARTS[1::2]:
        layout = processor.layout(*image.size)
        own = list(itertools.islice(rows, layout.features))
        size = {"width": image.width, "height": image.height}
        positions = Range(begin=own[0], end=own[-1] + 1)
        pictures.append(
            PromptPicture(positions=positions, rope_positions=layout.rope_positions, **size)
        )
    return pictures


def encode(model, build, image):
    tower = model.tower
    backends = {n: make_backend(build, p, source=model.source) for n, p in tower.programs.items()}
    passes = PicturePasses(tower.tower, backends, tower.tables, torch.float32, threads=1)
    pieces = passes.encode(tower.preprocessing.processor.pixels(image))
    try:
        while True:
            next(pieces)
    except StopIteration as end:
        return end.value


def our_logprobs(oracle, build):
    """Prefills PARTS in two passes, the second from within a picture, and then decodes OUTPUT."""
    model = open_model(oracle.folder)
    assert model.tower, model.picture_refusal
    tokens = oracle.inputs(PARTS)["input_ids"][0].tolist()
    processor = model.tower.preprocessing.processor
    feature_id = oracle.processor.tokenizer.convert_tokens_to_ids(oracle.case.tokens.feature)
    pictures = place_pictures(processor, tokens, feature_id)
    features = [encode(model, build, image) for image in PARTS[1::2]]
    adapter = len(model.adapters)

    backend = make_backend(build, model.program, source=model.source)
    decoder = model.config.decoder
    kv = StaticKv(model.cache_spec, 2048, 1, state_slots=2)
    # The second pass overwrites the end of the first, as after a prefix that is cached in part.
    cached = pictures[0].positions.end - 3
    passes = [(0, cached + 3, ZERO_STATE, {cached: 1, cached + 3: 2})]
    passes += [(cached, len(tokens) - 1, 1, {len(tokens) - 1: 1})]
    for begin, end, *state in passes:
        before = [each for each in pictures if each.positions.end <= end]
        own = [features[pictures.index(each)] for each in overlapping(before, begin, end)]
        prompt = tokens[:end], begin, before, own
        *_, progress = full_pass.full_pass(
            *(backend, embedded_ids(decoder, tokens[:end], before)[begin:], begin),
            *(kv.tensor, 0, 1, adapter),
            states=kv.states,
            state_slots=StateSlots(*state),
            fill_inputs=partial(fill_decoder_inputs, decoder, model.program, *prompt),
        )
        assert progress.share == 1

    text_model = open_model(oracle.folder, EngineSettings)
    assert not text_model.program.inputs
    backend = make_backend(build, text_model.program, source=model.source)
    rows = [tokens[-1], *OUTPUT[:-1]]
    state = StateSlots(1, {len(tokens) - 1 + len(rows): 1})
    entry = Entry(rows, len(tokens) - 1, [0], SamplingParams(), len(rows), state, adapter)
    workspace = backend.workspace(Capacity(len(rows), len(rows), 1, len(rows)))
    batch = Batch([entry._replace(rope_shift=rope_shift(pictures))], states=kv.states)
    run_whole(backend, workspace, batch, kv.tensor)
    return workspace.view(backend.program.output).log_softmax(-1)


def assert_equals_transformers(oracle, build):
    expected = oracle.logprobs(PARTS, OUTPUT)
    torch.testing.assert_close(our_logprobs(oracle, build), expected, rtol=0, atol=5e-4)


QUICK = ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4_small", "llama4"]


@pytest.mark.parametrize("name", slow_but([*CASES, *FORMS], QUICK))
def test_logprobs_equal_transformers(oracles, monkeypatch, name):
    monkeypatch.setattr(full_pass, "_PAIRS_PER_THREAD", 5_000)  # so that attention is cut up
    monkeypatch.setattr(full_pass, "_TILE_QUERIES", 64)
    assert_equals_transformers(oracles(name), BUILDS[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_small", "phi4_multimodal"])
def test_so_does_the_reference(oracles, name):
    assert_equals_transformers(oracles(name), "reference")


def without(tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(tensor))


def overridden(section, **values):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        config[section] = config[section] | values if values else None
        (folder / "config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [
        ("qwen3_vl", without("model.visual.pos_embed.weight"), "pos_embed"),
        ("qwen3_vl", without("model.visual.blocks.1.norm1.bias"), "norm1.bias"),
        ("qwen3_vl", overridden("vision_config", hidden_act="relu"), "hidden_act"),
        ("gemma4_small", overridden("vision_config"), "vision_config"),
        (
            "qwen2_5_vl",
            overridden("text_config", rope_parameters={"mrope_section": [1, 1, 1]}),
            "mrope_section",
        ),
        ("gemma3", lambda folder: (folder / "processor_config.json").unlink(), "preprocessor"),
    ],
)
def test_a_model_whose_tower_cannot_run_still_serves_text(oracles, tmp_path, name, edit, reason):
    folder = shutil.copytree(oracles(name).folder, tmp_path / "model")
    edit(folder)
    model = open_model(folder)
    assert model.tower is None
    assert reason in model.picture_refusal
    assert not model.program.inputs
