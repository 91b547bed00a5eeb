"""A whole mesh, with prefill on the CPU and decode on the card, against the CPU's reference.

The reference is fed the mesh's tokens. The error is the most by which a token's logprob differs, or
lies below the reference's likeliest. For scale, the control feeds it another prompt.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.gpu.setup import Row, Setup, model_folder, random_prompt
from benchmarks.lib.client import Answer, kvrelay_server
from engine.backends.reference.interpreter import Interpreter
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.models import record_model
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import RandomWeights
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

# In nats. bfloat16 rounds each input of a product by up to 0.4%, and logits reach about 5.
_TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1}
_FLAGS = ("--kernels=triton", "--kv-cache-memory-bytes=256MiB", "--max-model-len=2048")


def measure(setup: Setup) -> Iterator[Row]:
    config = setup.config("small")
    lengths, new, rows = ((40,), 3, 1) if setup.is_trial else ((2, 33, 300, 1000, 1500), 32, 16)
    prompts = [random_prompt(config, length, seed) for seed, length in enumerate(lengths)]
    limits = (f"--max-num-seqs={rows}", f"--max-num-batched-tokens={rows}")
    for dtype, tolerance in _TOLERANCES.items():
        reference = Interpreter(record_model(config)[1], RandomWeights(), Precision(dtype))
        for graphs in (True, False):
            eager = "--no-enforce-eager" if graphs else "--enforce-eager"
            with model_folder(config) as folder, ThreadPoolExecutor(len(prompts)) as pool:
                flags = (*setup.serve_flags(), *_FLAGS, *limits, f"--dtype={dtype}", eager)
                with kvrelay_server(str(folder), *flags) as server:
                    asked = [
                        pool.submit(server.complete, p, max_tokens=new, logprobs=0) for p in prompts
                    ]
                    answers = [each.result() for each in asked]
            if any(answer.headers["x-kvrelay-prefill"] == "local" for answer in answers):
                raise RuntimeError("the decode node computed a prompt itself")
            error = max(_error(reference, dtype, *p) for p in zip(prompts, answers, strict=True))
            other = random_prompt(config, lengths[-1] - 1, seed=-99) + prompts[-1][-1:]
            control = _error(reference, dtype, other, answers[-1])
            yield {
                "what": f"mesh in {dtype}, {'graphs' if graphs else 'eager'}",
                "error": error,
                "control": control,
                "target": tolerance,
                "met": error <= tolerance < control,
            }


def _error(reference: Interpreter, dtype: str, prompt: list[int], answer: Answer) -> float:
    given = answer.body["choices"][0]["logprobs"]
    tokens, program = [int(token) for token in given["tokens"]], reference.program
    fed = prompt + tokens[:-1]
    shape = CacheSpec.of(program, DTYPES[dtype]).without_windows()
    kv = PagedKv(shape, -(-len(fed) // BLOCK_TOKENS))
    workspace = reference.workspace(Capacity(len(fed), len(fed), 1, len(tokens)))
    batch = Batch([Entry(fed, 0, range(kv.num_pages), SamplingParams(), len(tokens))])
    run_whole(reference, workspace, batch, kv.tensor)
    logprobs = workspace.view(program.output).log_softmax(1)
    chosen = logprobs[range(len(tokens)), tokens]
    differences = (chosen - torch.tensor(given["token_logprobs"])).abs()
    return float(torch.maximum(differences, logprobs.amax(1) - chosen).max())
