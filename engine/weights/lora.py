"""Puts LoRA adapters into a program, and reads their weights.

No model knows of adapters. An `add_lora` op follows each linear that any adapter changes, and the
base weights stay as they are, in whatever format.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from engine.graph.program import Instruction, Lora, LoraTerm, Program
from engine.weights.sources.source import Source
from engine.weights.sources.tensor_files import TensorFiles
from kvrelay.internal.checkpoint.adapters import MERGE_INSTEAD, Adapter, LoraModule

log = logging.getLogger(__name__)

# What comes before `layers` differs between a multimodal model, its text model alone and a GGUF
# file, and between releases of transformers. An adapter of any of them fits the others.
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)+")


class _AdapterTensors:
    def __init__(self, adapter: Adapter, weights: Path) -> None:
        self._adapter = adapter
        self._files = TensorFiles([weights])

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._files.expect(name, shape).read()
        self._adapter.check_unchanged()
        if not tensor.isfinite().all():
            raise self._adapter.error(f"has values that are not finite in {name}. Train it again.")
        return tensor


def with_adapters(program: Program, adapters: Sequence[Adapter]) -> Program:
    """Returns the program with the adapters in it. Batches know them by number, from 1 on."""
    terms: dict[int, list[LoraTerm]] = defaultdict(list)  # by the index of their linear
    for number, adapter in enumerate(adapters, 1):
        _refuse_reordered_heads(adapter, program)
        for index, term in _terms_of(adapter, number, program):
            terms[index].append(term)
    instructions = []
    for index, instruction in enumerate(program.instructions):
        instructions.append(instruction)
        if index in terms:
            lora = Lora(tuple(terms[index]))
            args = {"y": instruction.out, "x": instruction.args["x"], "lora": lora}
            instructions.append(Instruction("add_lora", None, args))
    return replace(program, instructions=tuple(instructions))


def read_factors(source: Source, term: LoraTerm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Reads A, [rank, inputs], and B with the scale in it, [outputs, rank]."""
    tensors = term.tensors or source
    a = tensors.read(term.a, (term.rank, term.inputs))
    b = tensors.read(term.b, (term.outputs, term.rank))
    return a.to(dtype), (b.float() * term.scale).to(dtype)


def lora_bytes(program: Program, dtype: torch.dtype) -> int:
    """Returns the memory that the program's adapters take."""
    terms = (term for each in program.calls("add_lora") for term in each.args["lora"].terms)
    return dtype.itemsize * sum(term.rank * (term.inputs + term.outputs) for term in terms)


def _refuse_reordered_heads(adapter: Adapter, program: Program) -> None:
    """Refuses an adapter of Gated DeltaNet layers whose heads are not in the checkpoint's order."""
    if not any(each.args["tiled"] for each in program.calls("gated_delta_rule")):
        return
    if name := next((name for name in adapter.modules if ".linear_attn." in name), None):
        raise adapter.error(
            f"changes {name}, whose heads are in another order in a GGUF file. "
            "Serve it on the model in safetensors."
        )


def _terms_of(adapter: Adapter, number: int, program: Program) -> list[tuple[int, LoraTerm]]:
    """Finds each module's linear, by its index in the program, and its columns there."""
    places = _places(program)
    tensors = _AdapterTensors(adapter, adapter.weights) if adapter.weights else None
    terms = []
    for name, module in _text_modules(adapter).items():
        place = places.get(_unwrapped(f"{name}.weight"))
        if place is None:
            raise adapter.error(
                f"changes {name}, which is not a linear of this model's layers. Check that it is "
                f"for this model. Embeddings, lm_head and experts take no LoRA. {MERGE_INSTEAD}"
            )
        index, column, shape = place
        if (module.outputs, module.inputs) != shape:
            raise adapter.error(
                f"is for another model: its {name} is {[module.outputs, module.inputs]}, "
                f"and this model's is {list(shape)}."
            )
        term = LoraTerm(adapter=number, column=column, tensors=tensors, **module._asdict())
        terms.append((index, term))
    return terms


def _text_modules(adapter: Adapter) -> dict[str, LoraModule]:
    modules = adapter.text_modules
    if not modules:
        raise adapter.error("changes only the parts for pictures or sound, which take no LoRA.")
    if unused := len(adapter.modules) - len(modules):
        message = "The adapter %s changes %d linears for pictures or sound, which text does not use"
        log.info(message, adapter.name, unused)
    return modules


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _places(program: Program) -> dict[str, tuple[int, int, tuple[int, int]]]:
    """Maps each weight of the layers' linears to its linear, its first column and its shape."""
    places = {}
    for index, instruction in enumerate(program.instructions[: program.first_sampled_op]):
        if instruction.op == "linear":
            matrix = instruction.args["weight"]
            column = 0
            for name, size in matrix.parts:
                places[_unwrapped(name)] = index, column, (size, matrix.inputs)
                column += size
    return places
