"""Intel's extension against the reference. Those that need it run under `make test-ipex`."""

import importlib.util
from importlib import metadata

import pytest
import torch

from engine.backends.reference import ipex
from engine.backends.reference.interpreter import Interpreter
from engine.full_pass import full_pass
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.cache_layout import CacheLayout
from engine.kv.spec import CacheSpec
from engine.kv.static import StaticKv
from engine.models import record_model
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import RandomWeights
from kvrelay.internal.errors import SetupError
from tests.engine.harness import blank_kv
from tests.support.serve import serve

needs_ipex = pytest.mark.skipif(
    not importlib.util.find_spec("intel_extension_for_pytorch"), reason="see `make test-ipex`"
)
# Of a row's norm. In bfloat16 it rounds every product's inputs and outputs to 8 bits.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
SIZES = {"vocab_size": 200, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
FAMILIES = {
    "biases": {"model_type": "llama", "attention_bias": True, "tie_word_embeddings": True},
    "window": {"model_type": "mistral", "sliding_window": 24},
    "experts": {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2},
}


def backends(family, dtype):
    _, program = record_model(SIZES | HEADS | FAMILIES[family])
    kinds = (ipex.IpexBackend, Interpreter)
    return [kind(program, RandomWeights(), Precision(dtype)) for kind in kinds]


def assert_agree(actual, expected, dtype):
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < TOLERANCES[dtype]


@needs_ipex
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_paged_steps_agree_with_the_reference(family, dtype):
    steps = [
        [
            Entry(range(70), 0, [4, 0, 2], SamplingParams()),
            Entry(range(9, 40), 0, [3], SamplingParams()),
        ],
        [Entry(range(13), 70, [4, 0, 2], SamplingParams()), Entry([5], 31, [3], SamplingParams())],
        [Entry([1], 83, [4, 0, 2], SamplingParams()), Entry([6], 32, [3, 1], SamplingParams())],
    ]

    def logits(backend):
        kv = blank_kv(backend.program, 5, DTYPES[dtype])
        workspace = backend.workspace(Capacity(101, 101, 2, 2))
        for entries in steps:
            run_whole(backend, workspace, Batch(entries), kv)
            yield workspace.view(backend.program.output).clone()

    assert_agree(*(torch.cat([*logits(each)]) for each in backends(family, dtype)), dtype)


@needs_ipex
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("family", ["biases", "window"])
def test_a_full_pass_after_a_prefix_agrees_with_the_reference(family, dtype):
    def last_layer(backend):
        kv, tokens = (
            StaticKv(CacheSpec(CacheLayout.full(2), 2, 32, DTYPES[dtype]), 2000, 3),
            [*range(200)] * 4,
        )
        for first, end in ((0, 45), (45, 800)):
            list(full_pass(backend, tokens[first:end], first, kv.tensor, 2, threads=1))
        return kv.read(2, 1, range(800)).float().movedim(2, 0).flatten(1)

    assert_agree(*map(last_layer, backends(family, dtype)), dtype)


@needs_ipex
def test_a_mesh_on_it_answers_with_real_weights(smollm2):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    with serve(smollm2, "--kernels=ipex", "--disaggregate=always") as mesh:
        answer = mesh.generate(tokenizer.encode("one, two, three, four,").ids, max_tokens=4)
        assert [node["kernels"] for node in mesh.nodes()] == ["ipex", "ipex"]
    assert (tokenizer.decode(answer.tokens), answer.prefill != "local") == (" five, six,", True)


@pytest.mark.parametrize(
    ("torch_version", "precision", "complaint"),
    [
        ("2.13.0+cpu", Precision("bfloat16"), r"found 2\.8\.0 beside torch 2\.13.*install-ipex"),
        ("2.8.0+cpu", Precision("bfloat16", "int4"), "no --quantization"),
        ("2.8.0+cpu", Precision("float16"), "bfloat16 or float32"),
    ],
)
def test_what_it_cannot_run_is_explained(monkeypatch, torch_version, precision, complaint):
    monkeypatch.setattr(metadata, "version", lambda name: "2.8.0")
    monkeypatch.setattr(torch, "__version__", torch_version)
    with pytest.raises(SetupError, match=complaint):
        ipex.check_installed(precision)
