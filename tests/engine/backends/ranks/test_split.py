"""A program in shares computes what it does whole."""

import gc
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from engine import full_pass
from engine.backends.ranks import group
from engine.backends.ranks.cuts import CutSource
from engine.backends.ranks.split import split_program
from engine.graph.program import Matrix, Vector
from engine.graph.recorder import Ops
from engine.kv.paged import PagedKv
from engine.kv.static import StaticKv
from engine.loading.loader import load_model
from engine.loading.targets.ranks import run_follower
from engine.models import record_model
from engine.settings import EngineSettings
from engine.weights.formats.precision import Precision
from engine.weights.held import held_formats, read_rounded
from engine.weights.sources.source import RandomWeights
from kvrelay.internal.errors import SetupError
from tests.engine.backends.ranks.threads import CPUS, followers_that, split_backend
from tests.engine.families import CASES
from tests.engine.harness import BUILDS, FLOAT32, make_backend, slow_but
from tests.engine.models.test_models import assert_same, decoded_logits, oracle_logits
from tests.engine.weights import quantized
from tests.engine.weights.test_quantized import error, opened
from tests.support.models.checkpoints import TINY, save_tiny
from tests.support.waiting import wait_for


def llama(**changes):
    return record_model(TINY | {"model_type": "llama", "vocab_size": 301} | changes)[1]


def split_logits(*args, cached=(), **options):
    with split_backend(*args, **options) as (backend, shape):
        return decoded_logits(backend, cached, shape)


# Between them they have biases, fused tensors, norms of heads, windows and both kinds of experts.
QUICK = ["llama_tied_with_biases", "phi3", "gemma3", "qwen3_moe", "granitemoe"]
UNSPLIT = ("gemma4", "qwen3_5", "qwen3_next", "granitemoehybrid")


@pytest.mark.parametrize("name", slow_but(CASES, QUICK))
def test_two_ranks_equal_transformers_in_every_family(name, tmp_path):
    model_type, config = CASES[name]
    if name == "llama4":  # whose experts are too narrow to halve
        config = config | {"intermediate_size": 96}
    folder = save_tiny(tmp_path, model_type, vocab_size=301, **config)
    if model_type.startswith(UNSPLIT):
        reason = "heads of two shapes" if model_type.startswith("gemma4") else "recurrent layers"
        with pytest.raises(SetupError, match=reason):
            split_program(opened(folder)[0], 0, 2)
    else:
        assert_same(split_logits(*opened(folder)), oracle_logits(folder))


@pytest.mark.parametrize(("ranks", "build"), [(3, BUILDS[0]), (2, "reference"), (6, "portable")])
def test_more_ranks_uneven_shares_pieces_of_attention_and_the_ring(ranks, build, monkeypatch):
    monkeypatch.setattr(full_pass, "_PAIRS_PER_THREAD", 5_000)
    monkeypatch.setattr(full_pass, "_TILE_QUERIES", 64)
    monkeypatch.setattr(group, "_EXCHANGED_BYTES", 20_000)
    heads = {"num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 16}
    program = llama(intermediate_size=210, mlp_bias=True, attention_bias=True, **heads)
    actual = split_logits(program, RandomWeights(), ranks, build=build, cached=[32])
    assert_same(actual, decoded_logits(make_backend("reference", program)))


@pytest.mark.parametrize(
    ("name", "at_load"),
    [("w4a16-asymmetric", None), ("fp8-block", None), ("fp8-experts", None), ("w8a8", "int4")],
)
def test_quantised_shares_have_the_very_values_of_the_whole(name, at_load, tmp_path):
    quantized.CASES[name][0](tmp_path)
    (program, source), precision = opened(tmp_path), Precision("float32", at_load)
    for rank in range(2):
        share = split_program(program, rank, 2)
        own = CutSource(source, share.cuts)
        for matrix, format in held_formats(share.program, own, precision).items():
            cuts = [share.cuts[part] for part, _ in matrix.parts if part in share.cuts]
            pieces = read_rounded(own, matrix, format).split([n for _, n in matrix.parts])
            for cut, piece in zip(cuts, pieces, strict=False):
                whole = Matrix(((cut.tensor, cut.shape[0]),), cut.shape[1])
                assert format in ("int4", "int8")
                assert torch.equal(
                    piece, read_rounded(source, whole, format)[cut.outputs][:, cut.inputs]
                )
    expected = decoded_logits(make_backend(BUILDS[0], program, precision, source))
    # Inputs are rounded to int8 too, where the order of a sum can tip one over.
    assert error(split_logits(program, source, precision=precision), expected) < 0.02


def test_a_size_that_does_not_fit_is_refused_with_those_that_do():
    with pytest.raises(SetupError, match=r"KV heads, which is 2\. These fit: 1, 2\.$"):
        split_program(llama(), 0, 4)
    with pytest.raises(SetupError, match=r"width 64 is too narrow\. These fit: 1, 2\.$"):
        split_program(llama(num_key_value_heads=4, intermediate_size=64), 0, 4)


def test_an_op_that_needs_every_head_is_refused():
    ops = Ops(layers=1, kv_heads=2, head_dim=32)
    x = ops.linear(ops.input(64), Matrix((("q", 64),), 64))
    h = ops.attention(ops.rms_norm(x, Vector((("norm", 64),)), 1e-6), 0, 1.0)
    with pytest.raises(SetupError, match="cannot split this model's rms_norm"):
        split_program(ops.finish(ops.silu_mul(h, h)), 0, 2)


def load_two(settings):
    def run(rank, link, store):
        run_follower(settings, rank, link, store)

    settings = replace(settings, tensor_parallel_size=2)
    with followers_that(run, 2) as followers:
        engine = load_model(settings, followers)
        return decoded_logits(engine.backend, shape=engine.cache_spec)


@pytest.fixture
def settings(tmp_path):
    folder = save_tiny(tmp_path / "model", "llama", vocab_size=301)
    (folder / "tokenizer.json").write_text("{}")
    fixed = {"dtype": "float32", "cpus": CPUS, "pin_threads": False}
    return EngineSettings(model=str(folder), cache_dir=str(tmp_path / "cache"), **fixed)


def test_each_share_has_its_own_file_in_the_cache_or_does_without(settings):
    def files():
        return {(path, path.stat().st_ino) for path in Path(settings.cache_dir).iterdir()}

    expected, whole = decoded_logits(load_model(settings).backend), files()
    assert_same(load_two(settings), expected)
    assert len((shares := files()) - whole) == 2
    assert_same(load_two(settings), expected)
    assert files() == shares
    assert_same(load_two(replace(settings, cache_dir=f"{settings.model}/config.json")), expected)
    assert_same(load_two(replace(settings, kernels="reference")), expected)


def test_a_cut_inside_a_quantised_group_is_refused(settings):
    save_tiny(settings.model, "llama", vocab_size=301, num_attention_heads=2, head_dim=48)
    assert_same(load_two(settings), oracle_logits(settings.model))
    # Weights that are quantised at load are cut first, and so fit any size.
    int8, exact = replace(settings, quantization="int8"), oracle_logits(settings.model)
    assert error(load_two(int8), exact) < 1.5 * error(
        decoded_logits(load_model(int8).backend), exact
    )
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 48}
    quantized.by_transformers(Path(settings.model), (32, 32), **heads)
    with pytest.raises(SetupError, match=r"48 inputs of \S+o_proj.weight.* groups of 32"):
        load_two(settings)


def shared_kib():
    """For each mapping of a shared cache in this process, how much of it is in memory."""
    mappings = Path("/proc/self/smaps").read_text().split("memfd:kvrelay-kv")[1:]
    return sorted(int(each.partition("Rss:")[2].split()[0]) for each in mappings)


def test_shared_caches_take_memory_on_demand_and_give_it_back():
    gc.collect()
    with split_backend(llama(head_dim=64), RandomWeights(), precision=FLOAT32) as (_, shape):
        paged = PagedKv(shape, num_pages=8)
        tensor, page_kib = paged.tensor, paged.tensor[0].nbytes // 1024
        tensor[2] = 7
        paged.populate([2, 5])
        wait_for(lambda: shared_kib() == [0, 2 * page_kib], 10)
        del paged
        gc.collect()
        assert (tensor[2] == 7).all() and len(shared_kib()) == 2
        del tensor
        wait_for(lambda: not shared_kib(), 10)

        static = StaticKv(shape, max_positions=1 << 20, slots=256)  # 768 GiB
        static.read(3, 1, range(64)).fill_(1)
        static.truncate(3, 32)
        assert static.read(3, 1, range(32)).all()
        assert not static.read(3, 1, range(32, 64)).any()
