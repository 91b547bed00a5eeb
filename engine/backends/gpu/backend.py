"""A program with its weights on a card."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from engine.backends.gpu.device import Device
from engine.backends.gpu.lora import upload_lora
from engine.backends.gpu.weights import upload_weights
from engine.backends.gpu.workspace import Bound, GpuWorkspace
from engine.graph.backend import Capacity
from engine.graph.plan import Extent, Plan
from engine.graph.program import Experts, Instruction, Lora, Matrix, Program, Vector
from engine.weights.formats.precision import DTYPES, Precision
from engine.weights.sources.source import Source, read_vector

# Graphs, loaded kernels, the library's own workspace, and what the allocator rounds up.
_OVERHEAD_BYTES = 384 << 20


class GpuBackend:
    def __init__(
        self,
        program: Program,
        source: Source,
        precision: Precision,
        device: Device,
        *,
        kernels: str = "triton",
        graphs: bool = False,
    ) -> None:
        """Uploads the weights. `kernels` is "triton" or "torch".

        An op for which Triton has no launch runs as plain torch, and then there are no graphs.
        """
        self.name = kernels
        self.program = program
        self.plan = Plan(program)
        self.device = device
        self.progress = 0
        launches = [_launch(each) if kernels == "triton" else None for each in program.instructions]
        self.graphs = graphs and all(launches)
        pairs = zip(program.instructions, launches, strict=True)
        self.plain_ops = sorted({instruction.op for instruction, launch in pairs if not launch})
        weights = upload_weights(program, source, precision, device)
        dtype = DTYPES[precision.dtype]

        def bind(arg: Any) -> Any:
            match arg:
                case Matrix() | Experts():
                    return weights[arg]
                case Lora():
                    return upload_lora(arg, source, dtype, device.torch)
                case Vector():
                    return read_vector(source, arg).to(device.torch)
                case list():
                    return torch.tensor(arg, dtype=torch.float32, device=device.torch)
            return arg

        arguments = [
            {name: bind(arg) for name, arg in each.args.items()} for each in program.instructions
        ]
        self._bound = Bound(program, self.plan, device, dtype, arguments, launches)

    def workspace(self, capacity: Capacity) -> GpuWorkspace:
        return GpuWorkspace(self._bound, capacity, self._advance, graphs=self.graphs)

    def workspace_bytes(self, capacity: Capacity) -> int:
        return workspace_bytes(self.program, capacity, self.name)

    def _advance(self) -> None:
        self.progress += 1


def workspace_bytes(program: Program, capacity: Capacity, kernels: str = "triton") -> int:
    """Estimates, from above, the memory that a workspace takes on the card."""
    buffers = sum(
        buffer.width * (capacity.samples if buffer.extent is Extent.SAMPLES else capacity.rows)
        for buffer in Plan(program).buffers
    )
    temporaries = max(map(_temporary_width, program.instructions)) * capacity.rows
    # A caller edits and scores copies of the logits. Without Triton, sampling also sorts them.
    copies = (16 if kernels == "torch" else 3) * capacity.samples * program.output.width
    # Temporaries count twice, since graphs have a pool of their own.
    return 4 * (buffers + 2 * temporaries + copies) + _OVERHEAD_BYTES


def _launch(instruction: Instruction) -> Callable[..., None] | None:
    """Returns the op's Triton launch, if it has one that takes the instruction's options."""
    # This imports Triton, which a CPU's torch does not bring.
    from engine.backends.gpu.launches import LAUNCHES

    launch = LAUNCHES.get(instruction.op)
    if launch and instruction.args.keys() <= inspect.signature(launch).parameters.keys():
        return launch
    return None


def _temporary_width(instruction: Instruction) -> int:
    """Returns how many floats an op may need for each row, beside its operands."""
    args = instruction.args
    match instruction.op:
        case "experts":
            each_expert = args["gate_up"].outputs + args["down"].inputs + args["down"].outputs
            return int(args["routes"].width // 2 * each_expert)
        case "attention":
            return int(2 * args["queries"].width)
        case "linear":
            return int(2 * args["x"].width)
        case "add_lora":
            ranks = sum(term.rank for term in args["lora"].terms)
            return int(args["x"].width + 2 * ranks + args["y"].width)
    return 0
