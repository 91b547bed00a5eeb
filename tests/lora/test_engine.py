"""The add_lora op against the reference, and models with adapters against peft."""

import itertools
import random
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.backends.gpu.backend import GpuBackend
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.graph.program import Lora, LoraTerm
from engine.kv.paged import PagedKv
from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from engine.weights.formats.precision import Precision
from kvrelay.internal.checkpoint.adapters import MAX_RANK
from tests.engine.backends.gpu.harness import device
from tests.engine.families import CASES
from tests.engine.harness import BUILDS, every_build, make_backend, one_op, randn, run, slow_but
from tests.lora.adapters import load_peft, lora_flags, train_adapter
from tests.support.models.checkpoints import load_oracle, save_tiny
from tests.support.models.gguf_files import converted, write_gguf

TOKENS = random.Random(0).choices(range(300), k=21)


def lora_program(*terms, inputs=37, outputs=75):
    def record(ops, y, x):
        ops.add_lora(y, x, Lora(terms))
        return y

    return one_op(record, outputs, inputs)


def term(adapter, column, outputs, rank, inputs=37):
    names = {"a": f"a{adapter} {column}", "b": f"b{adapter} {column}"}
    sizes = {"rank": rank, "inputs": inputs, "outputs": outputs}
    return LoraTerm(adapter=adapter, column=column, scale=1.5, **names, **sizes)


def batch_of(adapters, lengths):
    pairs = zip(adapters, lengths, strict=True)
    return Batch([Entry([0] * length, 0, [0] * 3, adapter=adapter) for adapter, length in pairs])


@every_build
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_kernel_equals_the_reference_and_leaves_other_rows_and_columns_alone(build, dtype):
    program = lora_program(term(1, 0, 21, 1), term(1, 21, 54, 17), term(2, 21, 3, MAX_RANK))
    batch = batch_of([2, 0, 1, 2, 3, 1], [1, 2, 70, 9, 1, 1])
    y, x = randn(len(batch), 75), randn(len(batch), 37, seed=1)
    ours, expected = (
        run(each, program, [y, x], batch, precision=Precision(dtype))
        for each in (build, "reference")
    )
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    changed = torch.zeros_like(y, dtype=torch.bool)
    changed[batch.adapters == 1] = True
    changed[batch.adapters == 2, 21:24] = True
    assert torch.equal(ours != y, changed)


@every_build
def test_a_row_gets_the_same_bits_in_any_batch(build):
    program = lora_program(term(1, 0, 75, 16), term(2, 0, 75, 8))
    y, x = randn(12, 75), randn(12, 37, seed=1)
    together = run(build, program, [y, x], batch_of([2, 1], [3, 9]))
    assert torch.equal(together[-1:], run(build, program, [y[-1:], x[-1:]], batch_of([1], [1])))


@pytest.mark.parametrize(
    "bad", [term(1, 70, 6, 4), term(1, -1, 6, 4), term(1, 0, 6, 4, 38), term(1, 0, 6, MAX_RANK + 1)]
)
def test_a_term_that_would_leave_its_rows_is_refused(bad):
    with pytest.raises(ValueError, match=r"shapes|wrong size"):
        make_backend(BUILDS[0], lora_program(bad))


def opened(base, folders, **settings):
    flags = {"dtype": "float32", "lora_modules": lora_flags(folders)}
    return OpenedModel.of(EngineSettings(model=str(base), **flags | settings))


def batch_logprobs(model, kernels, numbers):
    """Runs TOKENS under each of those adapters in one batch: all but the last, and then that."""
    if kernels in ("torch", "triton"):
        backend = GpuBackend(
            model.program, model.source, model.precision, device(), kernels=kernels
        )
    else:
        backend = make_backend(kernels, model.program, model.precision, model.source)
    count = len(numbers)
    rows = count * len(TOKENS)
    workspace = backend.workspace(Capacity(rows, rows, count, count))
    logits = workspace.view(model.program.output)
    kv = PagedKv(model.cache_spec.without_windows(), count).tensor.to(logits.device)
    for first, stop in itertools.pairwise([0, len(TOKENS) - 1, len(TOKENS)]):
        entries = [
            Entry(TOKENS[first:stop], first, [page], SamplingParams(), adapter=number)
            for page, number in enumerate(numbers)
        ]
        run_whole(backend, workspace, Batch(entries), kv)
    return logits[:count].cpu().log_softmax(-1)


def logprobs_of(*oracles):
    return torch.stack(
        [each(torch.tensor([TOKENS])).logits[0, -1] for each in oracles]
    ).log_softmax(-1)


KERNELS = ["reference", "torch", "triton", *BUILDS]


@pytest.mark.parametrize("kernels", slow_but(KERNELS, ["torch", BUILDS[0]]))
def test_four_adapters_and_the_base_in_one_batch_equal_peft(quick_model, folders, oracles, kernels):
    expected = logprobs_of(*oracles.values())
    assert torch.pdist(expected, torch.inf).min() > 0.1  # so that a mix-up would show
    numbers = [3, 0, 1, 4, 2, 1]
    ours = batch_logprobs(opened(quick_model, folders), kernels, numbers)
    torch.testing.assert_close(ours, expected[numbers], rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantization": "int8"}], ids=str
)
def test_on_a_narrower_base_each_row_is_nearest_its_own_adapter(
    quick_model, folders, oracles, settings
):
    ours = batch_logprobs(opened(quick_model, folders, **settings), BUILDS[0], range(len(oracles)))
    distances = torch.cdist(ours, logprobs_of(*oracles.values()))
    assert distances.argmin(1).tolist() == list(range(len(oracles)))


def test_on_a_gguf_base_an_adapter_equals_peft(quick_model, folders, tmp_path):
    """The file has Q and K in llama.cpp's order. V's other type cuts the fused linear in two."""
    metadata, tensors = converted(quick_model)
    oracle = load_peft(quick_model, folders["all"])
    kind = gguf.GGMLQuantizationType.Q8_0
    for index, layer in enumerate(oracle.get_base_model().model.layers):
        name = f"blk.{index}.attn_v.weight"
        blocks = gguf.quantize(tensors[name], kind)
        tensors[name] = kind.name, blocks
        layer.self_attn.v_proj.weight.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    model = opened(write_gguf(tmp_path / "m.gguf", metadata, tensors), folders)
    assert len(model.program.matrices) > len(opened(quick_model, {}).program.matrices)
    ours = batch_logprobs(model, "reference", [1])  # which does not round activations
    torch.testing.assert_close(ours, logprobs_of(oracle), rtol=0, atol=5e-4)


def test_an_adapter_of_a_multimodal_model_fits_its_text_model(
    quick_model, folders, oracles, tmp_path
):
    path = shutil.copytree(folders["qv"], tmp_path / "qv") / "adapter_model.safetensors"
    tensors = {
        name.replace(".layers.", f".{part}.layers."): tensor.clone()
        for name, tensor in load_file(path).items()
        for part in ("language_model", "vision_tower.vision_model.encoder")
    }
    save_file(tensors, path)
    ours = batch_logprobs(opened(quick_model, {"qv": path.parent}), BUILDS[0], [1])
    torch.testing.assert_close(ours, logprobs_of(oracles["qv"]), rtol=0, atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["phi3", "qwen2", "gemma3", "glm4", "granitemoe"])
def test_other_families_equal_peft(tmp_path, model_type):
    config = next(config for kind, config in CASES.values() if kind == model_type)
    base = save_tiny(tmp_path / "base", model_type, vocab_size=301, **config)
    linears = r".*(self_attn|mlp)\.\w+_proj"  # which Gemma's vision tower has too
    folder = train_adapter(base, tmp_path / "lora", r=4, lora_alpha=16, target_modules=linears)
    expected = logprobs_of(load_oracle(base), load_peft(base, folder))
    assert (expected[0] - expected[1]).abs().max() > 0.01
    ours = batch_logprobs(opened(base, {"a": folder}), BUILDS[0], [0, 1])
    torch.testing.assert_close(ours, expected, rtol=0, atol=5e-4)
