"""Embeds or scores on sentence-transformers, ONNX Runtime or OpenVINO.

It takes the number of threads, and a folder for exported models. It reads [model, engine,
precision, batch size, inputs] and writes [seconds, rows], as lines of JSON. The runtimes get the
texts sorted by length, so that little is padding, and a batch on each core.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

THREADS = int(sys.argv[1])
FOLDER = Path(sys.argv[2])
NAMES = ["input_ids", "attention_mask"]

Feed = dict[str, Any]
Infer = Callable[[Feed], Any]  # gives the last layer's states
first_texts: list[str] = []  # on which int8 inputs are calibrated


@cache
def transformer(model: str, precision: str = "float32", scores: bool = False) -> Any:
    dtype = "float32" if precision == "float32" else "bfloat16"
    kind = CrossEncoder if scores else SentenceTransformer
    return kind(model, device="cpu", model_kwargs={"dtype": dtype})


class States(torch.nn.Module):
    def __init__(self, model: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained(model, attn_implementation="eager")

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def path_of(model: str, name: str) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    return FOLDER / f"{model.rpartition('/')[2]}-{name}"


def feed_of(model: str, texts: list[str]) -> Feed:
    encoded = transformer(model).tokenizer(texts, padding=True, return_tensors="np")
    return {name: encoded[name] for name in NAMES}


def exported(model: str) -> Path:
    """Returns the model in ONNX, with nothing fused."""
    path = path_of(model, "plain.onnx")
    if not path.exists():
        example = tuple(map(torch.tensor, feed_of(model, ["a b c", "d"]).values()))
        axes = {name: {0: "batch", 1: "tokens"} for name in NAMES}
        options: Any = {"input_names": NAMES, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(States(model).eval(), example, path, dynamo=False, **options)
    return path


@cache
def onnxruntime(model: str, precision: str) -> Infer:
    """Its x86 kernels have no 16-bit floats, so then it runs in float32."""
    from onnxruntime import InferenceSession, SessionOptions
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused, int8 = path_of(model, "fused.onnx"), path_of(model, "int8.onnx")
    if not int8.exists():
        optimize_model(str(exported(model)), "bert", opt_level=0).save_model_to_file(str(fused))
        quantize_dynamic(fused, int8, per_channel=True, extra_options={"DefaultTensorType": 1})
    options = SessionOptions()
    options.intra_op_num_threads = 1
    session = InferenceSession(int8 if precision == "int8" else fused, options)
    return lambda feed: session.run(None, feed)[0]


@cache
def openvino(model: str, precision: str) -> Infer:
    """In int8 both weights and inputs are quantised, as sentence-transformers' export has it."""
    import nncf
    import openvino as ov

    path = path_of(model, "int8.xml" if precision == "int8" else "float32.xml")
    if not path.exists():
        graph = ov.convert_model(exported(model))
        if precision == "int8":
            samples = nncf.Dataset([feed_of(model, [text]) for text in first_texts[:32]])
            graph = nncf.quantize(graph, samples, model_type=nncf.ModelType.TRANSFORMER)
        ov.save_model(graph, path, compress_to_fp16=False)
    config = {"NUM_STREAMS": THREADS, "INFERENCE_NUM_THREADS": THREADS}
    hint = {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
    compiled = ov.compile_model(path, "CPU", config | hint)
    own = threading.local()
    starting = threading.Lock()  # two threads that copy in their first inputs can deadlock

    def infer(feed: Feed) -> Any:
        with starting:
            if not hasattr(own, "request"):
                own.request = compiled.create_infer_request()
            own.request.start_async(feed)
        own.request.wait()
        return own.request.get_output_tensor(0).data

    return infer


def embed(model: str, infer: Infer, batch: int, texts: list[str], pool: ThreadPoolExecutor) -> Any:
    """Takes the mean of each text's tokens, as all the benchmark's models do."""
    encoded = transformer(model).tokenizer(texts)["input_ids"]
    order = np.argsort([-len(ids) for ids in encoded])

    def means(indices: Any) -> Any:
        ids = np.zeros((len(indices), len(encoded[indices[0]])), np.int64)
        mask = np.zeros_like(ids)
        for row, index in enumerate(indices):
            ids[row, : len(encoded[index])] = encoded[index]
            mask[row, : len(encoded[index])] = 1
        states = infer(dict(zip(NAMES, (ids, mask), strict=True)))
        return [each[:n].mean(0) for each, n in zip(states, mask.sum(1), strict=True)]

    batches = [order[i : i + batch] for i in range(0, len(order), batch)]
    return np.concatenate(list(pool.map(means, batches)))[np.argsort(order)]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the exporters print
    torch.set_num_threads(THREADS)
    pool = ThreadPoolExecutor(THREADS)

    def run(model: str, engine: str, precision: str, batch: int, inputs: list[Any]) -> Any:
        if engine != "sentence-transformers":
            infer = {"onnxruntime": onnxruntime, "openvino": openvino}[engine](model, precision)
            return embed(model, infer, batch, inputs, pool)
        if isinstance(inputs[0], str):
            return transformer(model, precision).encode(inputs, batch_size=batch)
        scorer = transformer(model, precision, scores=True)
        return scorer.predict(inputs, batch_size=batch, activation_fn=torch.nn.Identity())

    for line in sys.stdin:
        model, engine, precision, batch, inputs = json.loads(line)
        first_texts[:] = first_texts or inputs
        run(model, engine, precision, batch, inputs[:4])  # loads it, or pages it in again
        started = time.perf_counter()
        rows = run(model, engine, precision, batch, inputs)
        print(json.dumps([time.perf_counter() - started, rows.tolist()]), file=replies, flush=True)


if __name__ == "__main__":
    main()
