"""The time to the first token of one cold prompt, on chains of 1, 2, 4 and 8 prefill nodes.

Each node is a process with two CPUs of its own. This process stands in for the router and the
decode node: it cuts the prompt, takes all of the KV from the last link over loopback, and computes
the first token. It has no CPUs of its own, so the longest chain shares its CPUs with it.

The first cuts give each link the same arithmetic. Later links also relay more KV, so each repeat is
cut by the speeds that the links showed in the run before. A row is the best run of its length.
"""

import asyncio
import itertools
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks.gpu.setup import Row, Setup, model_folder, random_prompt
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.kv.paged import PagedKv
from engine.kv.transfer.receiver import Receiver
from engine.loading.loaded_model import LoadedModel
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from engine.speed import flops
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.net.rpc import open_channel
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.node_pb2 import NodeStatus, WatchRequest
from kvrelay.v1.node_pb2_grpc import NodeStub
from kvrelay.v1.prefill_pb2 import ChainLink, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from launcher.placement.topology import read_topology
from launcher.processes.orphans import PARENT_VARIABLE

_LENGTHS, _TOKENS, _CPUS_PER_NODE = (1, 2, 4, 8), 4096, 2
_TRIAL_LENGTHS, _TRIAL_TOKENS = (1, 2), 256
_KV_BYTES = 1 << 30  # room for one prompt
_MOST_RUNS = 3
_SECONDS = 65  # from the start, by which a repeat must be expected to end


class _Run(NamedTuple):
    seconds: float
    ends: list[int]  # of each link's tokens
    busy: list[float]  # the seconds for which each link computed


def measure(setup: Setup) -> Iterator[Row]:
    deadline = time.perf_counter() + _SECONDS
    cpus = _choose_cpus()
    if setup.is_trial or len(cpus) < 2 * _CPUS_PER_NODE:
        setup = setup._replace(device="cpu")
        lengths, tokens = list(_TRIAL_LENGTHS), _TRIAL_TOKENS
        places = [CpuList([cpus[index % len(cpus)]]) for index in range(max(lengths))]
    else:
        lengths, tokens = [n for n in _LENGTHS if n * _CPUS_PER_NODE <= len(cpus)], _TOKENS
        starts = range(0, max(lengths) * _CPUS_PER_NODE, _CPUS_PER_NODE)
        places = [CpuList(sorted(cpus[start : start + _CPUS_PER_NODE])) for start in starts]

    config = setup.config("1.7b")
    prompts = (random_prompt(config, tokens, seed) for seed in itertools.count())
    with model_folder(config) as folder, ExitStack() as stack:
        settings = EngineSettings(
            model=str(folder),
            load_format="dummy",
            cache_dir=setup.cache_dir,
            max_model_len=tokens,
            kv_cache_memory_bytes=_KV_BYTES,
            cpus=CpuList(sorted(set(itertools.chain(*places)))),
            pin_threads=False,
        )
        logs = [folder / f"node-{index}.log" for index in range(len(places))]
        nodes = [
            stack.enter_context(_prefill_node(settings, place, log))
            for place, log in zip(places, logs, strict=True)
        ]
        # While the nodes import torch, so that the weights are packed here, on every CPU.
        engine = load_model(settings)
        addresses = [_address(node, log) for node, log in zip(nodes, logs, strict=True)]
        runs = uvloop.run(_run_all(_Decoder(engine), addresses, lengths, prompts, deadline))

    alone = min(runs[1]).seconds
    for length in lengths:
        best = min(runs[length])
        yield {
            "what": f"first token of {tokens} on a chain of {length}, {engine.backend.name}",
            "nodes": length,
            "cpus_each": len(places[0]),
            "ttft_s": best.seconds,
            "speedup": alone / best.seconds,
            "efficiency": alone / best.seconds / length,
            "runs_s": [run.seconds for run in runs[length]],
            "ends": best.ends,
            "busy_s": best.busy,
        }


def cut(work: Cost, tokens: int, speeds: Sequence[float]) -> list[int]:
    """Returns the end of each link's tokens, which give it work in proportion to its speed."""
    per_speed = work.seconds(0, tokens) / sum(speeds)
    ends = [0]
    for index, speed in enumerate(itertools.accumulate(speeds[:-1]), 1):
        end = work.tokens_within(per_speed * speed, 0)
        ends.append(min(max(end, ends[-1] + 1), tokens - (len(speeds) - index)))
    return [*ends[1:], tokens]


def _choose_cpus() -> list[int]:
    """Picks one CPU of each core, if there are enough, or else keeps a core to one node."""
    topology = read_topology()
    cpus = sorted(topology.cpus, key=lambda cpu: (cpu.numa_node, cpu.core))
    cores = list({cpu.core: cpu for cpu in cpus}.values())
    chosen = cores if len(cores) >= max(_LENGTHS) * _CPUS_PER_NODE else cpus
    allowed = math.ceil(topology.quota or len(chosen))
    return [cpu.number for cpu in chosen[:allowed]]


@contextmanager
def _prefill_node(
    settings: EngineSettings, cpus: CpuList, log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts one, and does not wait for it."""
    command = [
        *(sys.executable, "-P", "-m", "launcher", "prefill", settings.model),
        "--port=0",
        "--load-format=dummy",
        f"--cpus={cpus}",
        f"--cache-dir={settings.cache_dir}",
        f"--max-model-len={settings.max_model_len}",
        f"--kv-cache-memory-bytes={settings.kv_cache_memory_bytes}",
        "--no-enable-prefix-caching",  # so that no run pays for evicting the one before
    ]
    variables = os.environ | {PARENT_VARIABLE: str(os.getpid())}
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=variables) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def _address(node: subprocess.Popen[bytes], log: Path) -> str:
    """Waits until the node is ready."""
    while not (ready := re.search(r"Ready on (\S+:\d+)\D", log.read_text())):
        if node.poll() is not None:
            raise RuntimeError(f"A prefill node did not start:\n{log.read_text()[-3000:]}")
        time.sleep(0.05)
    return ready[1]


class _Decoder:
    """Does a decode node's part in the first token."""

    def __init__(self, engine: LoadedModel) -> None:
        self._engine = engine
        self.work = flops(engine.backend.program, engine.backend.plan)
        self._table = list(range(engine.budget.max_model_len // BLOCK_TOKENS))
        self._kv = PagedKv(engine.cache_spec.without_windows(), len(self._table))
        self._kv.tensor.zero_()  # a decode node takes these page faults on a thread apart
        self._workspace = engine.backend.workspace(Capacity(1, 1, sequences=1, samples=1))

    async def first_token(self, prompt: list[int], links: Sequence[ChainLink]) -> int:
        *earlier, last = links
        request = PrefillRequest(expected=last.expected, token_ids=prompt[:-1], chain=earlier)
        receiver = Receiver(self._kv, self._table, range(len(prompt) - 1))
        async with open_channel(last.address, bulk=True) as channel:
            async for response in PrefillStub(channel).Prefill(request):
                if response.HasField("chunk"):
                    receiver.write(response.chunk)
        receiver.commit()
        batch = Batch([Entry(prompt[-1:], len(prompt) - 1, self._table, SamplingParams())])
        run_whole(self._engine.backend, self._workspace, batch, self._kv.tensor)
        self._engine.host.pool.rest()
        return int(batch.sampled[0])


async def _run_all(
    decoder: _Decoder,
    addresses: list[str],
    lengths: list[int],
    prompts: Iterator[list[int]],
    deadline: float,
) -> dict[int, list[_Run]]:
    """Runs each length once, and repeats those for which there is time."""
    runs: dict[int, list[_Run]] = {length: [] for length in lengths}
    for _, length in itertools.product(range(_MOST_RUNS), reversed(lengths)):
        speeds = [1.0] * length
        if runs[length]:
            last = runs[length][-1]
            if time.perf_counter() + last.seconds > deadline:
                continue
            spans = zip(itertools.pairwise([0, *last.ends]), last.busy, strict=True)
            speeds = [decoder.work.seconds(*span) / busy for span, busy in spans]
        runs[length].append(await _run(decoder, addresses[:length], next(prompts), speeds))
    return runs


async def _run(
    decoder: _Decoder, addresses: list[str], prompt: list[int], speeds: list[float]
) -> _Run:
    ends = cut(decoder.work, len(prompt) - 1, speeds)
    before = [await _idle_status(address) for address in addresses]
    links = [
        ChainLink(address=address, expected=status.identity, end=end)
        for address, status, end in zip(addresses, before, ends, strict=True)
    ]
    started = time.perf_counter()
    await decoder.first_token(prompt, links)
    seconds = time.perf_counter() - started
    after = [await _idle_status(address) for address in addresses]
    pairs = zip(before, after, strict=True)
    return _Run(
        seconds, ends, [b.counters.busy_seconds - a.counters.busy_seconds for a, b in pairs]
    )


async def _idle_status(address: str) -> NodeStatus:
    """Waits until the node has given back its last prompt's memory."""
    async with asyncio.timeout(30), open_channel(address) as channel:
        async for status in NodeStub(channel).Watch(WatchRequest()):
            if not (status.running or status.kv_tokens_cached):
                return status
    raise RuntimeError(f"The prefill node at {address} has stopped.")
