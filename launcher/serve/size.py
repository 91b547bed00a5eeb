"""The host memory that a model takes when it is loaded."""

import json
import pickle  # noqa: TID251 (only to a child of this process)
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from launcher.serve.plan import ModelPlan

_PROCESS_BYTES = 384 << 20  # Python, torch and a step's activations


class NodeSize(NamedTuple):
    weight_bytes: int  # which the nodes that hold them in one format share
    own_bytes: int  # adapters, a draft model and a vision tower, or an encoder's activations
    least_kv_bytes: int


class ModelSize(NamedTuple):
    weight_bytes: int
    least_bytes: int  # with its processes, and the smallest KV caches that it is loaded with
    least_kv_bytes: tuple[int, ...]  # of each node


def measure(plans: Sequence[ModelPlan]) -> list[ModelSize]:
    """Sizes the models by the nodes' own rules. Raises SetupError if a node would refuse one."""
    asked = [node.settings for plan in plans for node in plan.nodes if not node.is_on_gpu]
    distinct: list[EngineSettings] = list(dict.fromkeys(asked))
    found = dict(zip(distinct, _measure_apart(distinct) if distinct else [], strict=True))
    return [_add_up(plan, found) for plan in plans]


def _measure_apart(nodes: Sequence[EngineSettings]) -> list[NodeSize]:
    """Asks a child, since the engine loads torch, which `serve` would then hold for ever."""
    command = [sys.executable, "-P", "-m", "launcher.serve.node_size"]
    child = subprocess.run(command, input=pickle.dumps(nodes), capture_output=True)
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(last_words or f"Sizing the models ended with status {child.returncode}.")
    return [NodeSize(*each) for each in json.loads(child.stdout)]


def _add_up(plan: ModelPlan, found: dict[EngineSettings, NodeSize]) -> ModelSize:
    sizes = []
    copies = {}
    for node in plan.nodes:
        settings = node.settings
        size = NodeSize(0, 0, 0) if node.is_on_gpu else found[settings]
        sizes.append(size)
        copies[settings.dtype, settings.quantization, node.is_on_gpu] = (
            size.weight_bytes * settings.weight_copies
        )
    weights = sum(copies.values())
    processes = sum(node.settings.tensor_parallel_size for node in plan.nodes)
    rest = sum(size.own_bytes + size.least_kv_bytes for size in sizes)
    least_kv = tuple(size.least_kv_bytes for size in sizes)
    return ModelSize(weights, weights + processes * _PROCESS_BYTES + rest, least_kv)
