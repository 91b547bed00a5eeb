"""Random checkpoints through static prefill, the wire and paged decode, against transformers."""

import functools
import itertools
import random

import pytest
import torch

from engine import full_pass
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import ZERO_STATE, Batch, Entry, SamplingParams, StateSlots
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.kv.static import StaticKv
from engine.kv.transfer.receiver import Receiver
from engine.kv.transfer.sender import layer_chunks, state_chunks
from engine.loading.loader import load_model
from engine.loading.opened_model import OpenedModel
from engine.models import ARCHITECTURES, record_model
from engine.settings import EngineSettings
from engine.weights.sources.source import Safetensors
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.v1.prefill_pb2 import PrefillResponse
from tests.engine.families import CASES
from tests.engine.harness import BUILDS, make_backend, slow_but
from tests.engine.weights.quantized import edit_tensors
from tests.support.models.checkpoints import load_oracle, save_tiny, save_tiny_llama
from tests.towers.families import CASES as TOWER_CASES

TOKENS = random.Random(0).choices(range(301), k=450)
STEPS = (1, 9, 1)  # of decode, in tokens


def decoded_logits(backend, cached=(), shape=None):
    """Prefills the start of TOKENS, sends its KV into shuffled pages, and runs STEPS there."""
    program, split = backend.program, len(TOKENS) - sum(STEPS)
    shape = shape or CacheSpec.of(program, torch.float32)
    columns = shape.layout.num_columns
    static, paged = StaticKv(shape, 512, 2, state_slots=1), PagedKv(shape, 15 * columns, 1)
    paged.tensor.fill_(torch.nan)  # so that a kernel that reads before a window is found out
    for first, stop in itertools.pairwise([0, *cached, split]):
        state = StateSlots(1 if first else ZERO_STATE, {stop: 1})
        tokens = TOKENS[first:stop]
        *_, end = full_pass.full_pass(
            backend, tokens, first, static.tensor, 1, 1, states=static.states, state_slots=state
        )
        assert (end.layers, end.share) == (shape.layers, 1)

    table = random.Random(1).sample(range(15 * columns), 15 * columns)
    begins = [32 * group.kind.first_block(split) for group in shape.layout.groups]
    receiver = Receiver(paged, table, range(split), begins, state_slot=1)
    for layer in range(shape.layers):
        if layer in shape.layout.state_parts:
            for sent in state_chunks(static.read_state(1, layer), layer, split):
                receiver.write_state(PrefillResponse.FromString(sent.SerializeToString()).state)
            continue
        for part in (range(45), range(45, split)):
            for sent in layer_chunks(static.read(1, layer, part), layer, part.start, as_int8=False):
                receiver.write(PrefillResponse.FromString(sent.SerializeToString()).chunk)
    receiver.commit()

    workspace, logits = backend.workspace(Capacity(max(STEPS), max(STEPS), 1, max(STEPS))), []
    for first, stop in itertools.pairwise(itertools.accumulate(STEPS, initial=split)):
        state = StateSlots(1, {stop: 1})
        entry = Entry(TOKENS[first:stop], first, table, SamplingParams(), stop - first, state)
        run_whole(backend, workspace, Batch([entry], columns, paged.states), paged.tensor)
        logits.append(workspace.view(program.output)[: stop - first].clone())
    return torch.cat(logits)


def oracle_logits(folder):
    return load_oracle(folder)(torch.tensor([TOKENS])).logits[0, -sum(STEPS) :]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a case's program, its weights, and the logits that transformers computes."""

    @functools.cache
    def make(name):
        model_type, config = CASES[name]
        folder = save_tiny(tmp_path_factory.mktemp(name), model_type, vocab_size=301, **config)
        assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard_size" in config)
        checkpoint = Checkpoint(folder)
        return record_model(checkpoint.config)[1], Safetensors(checkpoint), oracle_logits(folder)

    return make


def test_every_architecture_has_a_case():
    with_towers = {case.model_type for case in TOWER_CASES.values()} | {"idefics3", "phi4mm"}
    assert {model_type for model_type, _ in CASES.values()} | with_towers == set(ARCHITECTURES)


@pytest.mark.parametrize("build", slow_but(["reference", *BUILDS], ["reference", BUILDS[0]]))
@pytest.mark.parametrize("name", CASES)
def test_logits_equal_transformers(case, monkeypatch, name, build):
    monkeypatch.setattr(full_pass, "_PAIRS_PER_THREAD", 50_000)  # so that attention is cut up
    monkeypatch.setattr(full_pass, "_TILE_QUERIES", 64)
    program, source, expected = case(name)
    assert_same(decoded_logits(make_backend(build, program, source=source)), expected)


@pytest.mark.parametrize("build", ["reference", *BUILDS])
@pytest.mark.parametrize("name", ["llama_sharded", "mixtral"])
def test_a_pass_goes_on_from_a_cached_prefix(case, monkeypatch, name, build):
    monkeypatch.setattr(full_pass, "_PAIRS_PER_THREAD", 5_000)
    monkeypatch.setattr(full_pass, "_TILE_QUERIES", 64)
    program, source, expected = case(name)
    backend = make_backend(build, program, source=source)
    for cached in ([32], [96, 416], [438]):
        assert_same(decoded_logits(backend, cached), expected)


@pytest.mark.parametrize("saved", ["as the head", "twice", "twice, with a row retrained"])
def test_tied_embeddings_follow_the_tensors_as_in_transformers(tmp_path, saved):
    def edit(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if saved == "as the head":
            del tensors["model.embed_tokens.weight"]
        if "retrained" in saved:
            tensors["lm_head.weight"][-1] *= -1

    edit_tensors(save_tiny(tmp_path, "llama", vocab_size=301, tie_word_embeddings=True), edit)
    model = OpenedModel.of(EngineSettings(model=str(tmp_path)))
    assert sum(matrix.sensitive for matrix in model.program.matrices) == 1 + ("retrained" in saved)
    backend = make_backend(BUILDS[0], model.program, source=model.source)
    assert_same(decoded_logits(backend), oracle_logits(tmp_path))


def test_a_head_size_without_kernels_falls_back_with_a_warning(tmp_path, caplog):
    save_tiny_llama(tmp_path, vocab_size=301, head_dim=20)
    fixed = {"dtype": "float32", "pin_threads": False, "cache_dir": str(tmp_path / "cache")}
    engine = load_model(EngineSettings(model=str(tmp_path), **fixed))
    assert_same(decoded_logits(engine.backend), oracle_logits(tmp_path))
    assert "Falling back to the slow PyTorch reference" in caplog.text
