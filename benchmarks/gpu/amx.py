"""The host's prefill in bfloat16 and int8, beside transformers in bfloat16, and on fewer CPUs.

Without AMX it measures the best build that there is, and judges no speed. kvrelay's prefill needs
only the KV of the last layer, as in service. Each gets the better of all CPUs and every other one.
They run in turns, each in a process of its own, and a figure is the best of its turns.
"""

import functools
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from benchmarks.gpu.setup import Row, Setup, model_folder, random_prompt
from engine.backends.cpu import _native
from engine.full_pass import full_pass
from engine.kv.static import StaticKv
from engine.loading.loaded_model import LoadedModel
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.topology import read_topology

_TARGET_GAIN, _TARGET_INT8_GAIN = 2, 1.5
_TURNS, _SECONDS = 3, 40  # after which no turn begins
_PEER = "transformers"


def measure(setup: Setup) -> Iterator[Row]:
    config = setup.config("1.7b")
    prompt = random_prompt(config, 64 if setup.is_trial else 4096, seed=0)
    # By name, so that AMX that fails its check is reported and not passed over.
    build, cpus = _native.builds()[0], len(os.sched_getaffinity(0))
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with model_folder(config) as folder, ExitStack() as stack:
        settings = EngineSettings(
            model=str(folder), load_format="dummy", cache_dir=setup.cache_dir, kernels=build
        )
        int8 = replace(settings, quantization="int8", cache_dir=str(folder / "int8"))
        runs = {
            "bfloat16": functools.partial(_on_kvrelay, settings),
            "int8": functools.partial(_on_kvrelay, int8),
            _PEER: functools.partial(_on_transformers, str(folder)),
        }
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in runs}
        for loading in [processes[name].submit(run, prompt[:64], 1) for name, run in runs.items()]:
            loading.result()

        def time_one(name: str, count: int) -> None:
            times[name][count].append(processes[name].submit(runs[name], prompt, count).result())

        deadline = time.perf_counter() + _SECONDS
        for _ in range(_TURNS):
            for name in runs if time.perf_counter() < deadline else ():
                for count in {cpus, -(-cpus // 2)}:
                    time_one(name, count)
        yield from _gains(setup, build, len(prompt), times)
        for count in (n for n in (4, 2, 1) if n < cpus // 2):
            time_one("bfloat16", count)
    yield from _scaling(times["bfloat16"])


def _gains(
    setup: Setup, build: str, tokens: int, times: dict[str, dict[int, list[float]]]
) -> Iterator[Row]:
    best = {}
    for name, by_cpus in times.items():
        best[name] = min(map(min, by_cpus.values()))
        turns = {f"on_{count}_cpus_s": seconds for count, seconds in by_cpus.items()}
        yield {"what": f"prefill of {tokens} tokens, {name}", "s": best[name], **turns}
    pairs = (("bfloat16", _PEER, _TARGET_GAIN), ("int8", "bfloat16", _TARGET_INT8_GAIN))
    for ours, theirs, target in pairs:
        gain = best[theirs] / best[ours]
        met = setup.judge(gain >= target) if build == "amx" else None
        yield {
            "what": f"{ours} on {build} over {theirs}",
            "gain": gain,
            "target": target,
            "met": met,
        }


def _scaling(times: dict[int, list[float]]) -> Iterator[Row]:
    for count in sorted(times):
        seconds = min(times[count])
        cores = len({cpu.core for cpu in read_topology().cpus if cpu.number in _spread(count)})
        figures = {"cores": cores, "s": seconds, "speedup": min(times[min(times)]) / seconds}
        yield {"what": f"one node on {count} CPUs", **figures}


@functools.cache
def _spread(count: int) -> CpuList:
    """Picks so many CPUs, on as many cores as there are."""
    cpus = read_topology().cpus
    ordered = sorted(cpus, key=lambda cpu: (cpu.number != cpu.core, cpu.numa_node, cpu.number))
    return CpuList(sorted(cpu.number for cpu in ordered[:count]))


@functools.cache
def _engine(settings: EngineSettings, count: int) -> LoadedModel:
    return load_model(replace(settings, cpus=_spread(count)))


def _on_kvrelay(settings: EngineSettings, prompt: list[int], count: int) -> float:
    engine, anywhere = _engine(settings, count), os.sched_getaffinity(0)
    kv = StaticKv(engine.cache_spec, len(prompt), slots=1)  # a new prompt pays for its pages
    engine.host.pool.pin_caller()
    started = time.perf_counter()
    list(full_pass(engine.backend, prompt, 0, kv.tensor, 0, engine.host.pool.width()))
    seconds = time.perf_counter() - started
    engine.host.pool.rest()
    os.sched_setaffinity(0, anywhere)
    return seconds


@functools.cache
def _transformers_model(folder: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]


@torch.inference_mode()
def _on_transformers(folder: str, prompt: list[int], count: int) -> float:
    model = _transformers_model(folder)
    torch.set_num_threads(count)
    started = time.perf_counter()
    model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
    return time.perf_counter() - started
