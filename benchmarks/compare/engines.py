"""Starts the engines that the command line names, and keeps each for the rows that need it."""

import argparse
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare.suites import GGUF_TYPES, INT8_KV
from benchmarks.lib.client import kvrelay_server, server
from benchmarks.lib.contenders import Measure, over_http, worker
from benchmarks.lib.llama_bench import LlamaBench
from benchmarks.lib.turns import Contender
from kvrelay.internal.checkpoint.checkpoint import Checkpoint

_GGUF_TYPES = {"16-bit": "f16", "int8": "Q8_0", "int4": "Q4_0"} | {t: t for t in GGUF_TYPES}
# What `{}` in a peer's path stands for, unless --variant says otherwise.
DEFAULT_VARIANTS = {
    "llama.cpp": _GGUF_TYPES,
    "ik_llama.cpp": _GGUF_TYPES,
    "openvino": {"16-bit": "fp16", "int8": "int8", "int4": "int4"},
}
_KVRELAY_FLAGS = {
    "serve": [],
    "one node": ["--prefill-nodes=0"],
    INT8_KV: ["--kv-cache-dtype=int8"],
    "other kvrelay": [],
}


class Instance(NamedTuple):
    """A contender with one model's weights at one width."""

    contender: Contender
    model: str
    weights: str


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    peers = parser.add_argument_group(
        "peers",
        "A peer runs only if its flag is given. In a path, {} stands for the type of the weights, "
        "and {model} for the last part of the model's name.",
    )
    peers.add_argument("--llama-bench", nargs=2, metavar=("PROGRAM", "MODEL-{}.gguf"))
    peers.add_argument("--ik-llama-bench", nargs=2, metavar=("PROGRAM", "MODEL-{}.gguf"))
    peers.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER-{}"))
    peers.add_argument("--vllm", nargs=2, metavar=("PYTHON", "DTYPE"))
    peers.add_argument("--gguf", metavar="MODEL-{}.gguf", help="what kvrelay serves in `gguf`")
    peers.add_argument("--other-kvrelay", metavar="PROGRAM", help="another checkout's command")


class Engines:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._peer_flags = {
            "llama.cpp": args.llama_bench,
            "ik_llama.cpp": args.ik_llama_bench,
            "openvino": args.openvino,
            "vllm": args.vllm,
            "other kvrelay": args.other_kvrelay,
        }
        self._running: dict[Instance, tuple[Measure, ExitStack]] = {}

    def has(self, engine: str) -> bool:
        """Returns False for a peer whose flag was not given."""
        return bool(self._peer_flags.get(engine, True))

    def weights_path(self, instance: Instance) -> str | None:
        """Returns an engine's own file or folder, or None if it reads the checkpoint."""
        engine, variant = instance.contender
        model = Path(instance.model).name
        if engine in DEFAULT_VARIANTS:
            _, pattern = self._peer_flags[engine]
            return str(pattern.format(variant.split()[0], model=model))
        if instance.weights not in GGUF_TYPES:
            return None
        if not self._args.gguf:
            raise ValueError("these rows need --gguf")
        return str(self._args.gguf.format(instance.weights, model=model))

    def get(self, instance: Instance) -> Measure:
        """Starts the instance, unless it is running."""
        if instance not in self._running:
            stack = ExitStack()
            self._running[instance] = (stack.enter_context(self._start(instance)), stack)
        measure, _ = self._running[instance]
        return measure

    def stop(self, *, keep: Collection[Instance] = ()) -> None:
        for instance in [each for each in self._running if each not in keep]:
            _, stack = self._running.pop(instance)
            stack.close()

    def _start(self, instance: Instance) -> AbstractContextManager[Measure]:
        engine, variant = instance.contender
        if path := self.weights_path(instance):
            if engine in _KVRELAY_FLAGS:
                return over_http(kvrelay_server(path, *_KVRELAY_FLAGS[engine]))
            program, _ = self._peer_flags[engine]
            if engine == "openvino":
                return worker(program, "on_openvino.py", path)
            _, *options = variant.split()
            return nullcontext(LlamaBench(program, path, options, engine == "ik_llama.cpp").measure)
        folder = str(Checkpoint.find(instance.model, weights=True).folder)
        if engine == "transformers":
            return worker(sys.executable, "on_transformers.py", folder)
        if engine == "vllm":
            python, dtype = self._args.vllm
            command = [python, "-m", "vllm.entrypoints.openai.api_server", "--host=127.0.0.1"]
            command += [f"--model={folder}", f"--dtype={dtype}", "--max-model-len=8192"]
            return over_http(server(command, ready="Application startup complete"))
        flags = [f"--load-format={self._args.load_format}", *_KVRELAY_FLAGS[engine]]
        if instance.weights != "16-bit":
            flags.append(f"--quantization={instance.weights}")
        if engine == "other kvrelay":
            return over_http(kvrelay_server(folder, *flags, program=[self._args.other_kvrelay]))
        return over_http(kvrelay_server(folder, *flags))
