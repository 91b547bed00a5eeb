"""Reading a checkpoint's floats, and a node under --hf-overrides."""

import json

import pytest
import torch
from safetensors.torch import save_file

from engine.graph.program import Matrix
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from engine.weights import held
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import as_floats, round_to
from engine.weights.held import read_held
from engine.weights.sources import tensor_files
from engine.weights.sources.source import Safetensors
from engine.weights.sources.tensor_files import FileTensor
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from router.model.served_model import Model
from router.settings import RouterSettings
from tests.engine.harness import randn
from tests.engine.models.test_models import assert_same, decoded_logits, oracle_logits
from tests.engine.weights.quantized import edit_config
from tests.support.models.checkpoints import save_tiny_llama


def source_of(folder, tensors):
    (folder / "config.json").write_text("{}")
    save_file(tensors, folder / "model.safetensors")
    return Safetensors(Checkpoint(folder))


@pytest.mark.parametrize("format", [WeightFormat.FLOAT16, WeightFormat.INT4])
def test_pieces_come_to_the_same_as_the_whole(tmp_path, monkeypatch, format):
    monkeypatch.setattr(held, "_PIECE_WEIGHTS", 45 * 7)
    a, b = randn(10, 45), randn(23, 45, seed=1)
    source = source_of(tmp_path, {"a": a, "b": b})
    whole = read_held(source, Matrix((("a", 10), ("b", 23)), 45), format)
    assert torch.equal(as_floats(whole, 45), round_to(torch.cat([a, b]), format))


def test_a_slice_of_a_stack_is_read_alone_and_the_header_is_not(tmp_path, monkeypatch):
    stack = randn(5, 8, 16)
    source, sizes, read = source_of(tmp_path, {"w": stack}), [], FileTensor._bytes
    monkeypatch.setattr(FileTensor, "_bytes", lambda t, a, n: sizes.append(n) or read(t, a, n))
    monkeypatch.setattr(tensor_files, "read_header", None)
    assert torch.equal(
        read_held(source, Matrix((("w", 8),), 16, index=3), WeightFormat.FLOAT32), stack[3]
    )
    assert sizes == [stack[3].nbytes]
    with pytest.raises(SetupError, match="a stack of at least 6"):
        source.open("w", (8, 16), 5)


def test_a_missing_tensor_is_named_with_a_remedy(tmp_path):
    with pytest.raises(SetupError, match=r"lacks the tensor b, .* download it again"):
        source_of(tmp_path, {"a": randn(2, 2)}).open("b", (2, 2))


def test_a_file_that_is_cut_off_later_is_not_read_as_zeros(tmp_path):
    source, path = source_of(tmp_path, {"a": randn(99)}), tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(SetupError, match="cut off while it was being read"):
        source.read("a", (99,))


def test_both_spellings_of_a_multimodal_models_tensors_are_read(tmp_path):
    norm, head = randn(4), randn(4, seed=1)
    source = source_of(tmp_path, {"model.language_model.norm.weight": norm, "lm_head.weight": head})
    assert torch.equal(source.read("language_model.model.norm.weight", (4,)), norm)
    assert torch.equal(source.read("language_model.lm_head.weight", (4,)), head)


def test_overrides_lengthen_a_model_as_an_edited_config_would(tmp_path):
    folder = save_tiny_llama(tmp_path, vocab_size=301, max_position_embeddings=128)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    common = {"model": str(folder), "max_model_len": 512}
    overridden = common | {"hf_overrides": json.dumps({"rope_scaling": yarn})}
    node = {"dtype": "float32", "pin_threads": False, "cache_dir": str(tmp_path / "cache")}

    with pytest.raises(SetupError, match=r"limit is 128.*--hf-overrides"):
        load_model(EngineSettings(**common, **node))
    engine = load_model(EngineSettings(**overridden, **node))
    router = Model.load(RouterSettings(**overridden))
    assert router.fingerprint.config == engine.fingerprint.config
    assert router.fingerprint.config != Checkpoint(folder).config_digest()
    edit_config(folder, rope_parameters=yarn | {"rope_theta": 10_000.0})
    assert_same(decoded_logits(engine.backend), oracle_logits(folder))
