"""Simulated routers, which play a trace of requests to simulated nodes."""

import gc
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.simulator.clock import Clock
from benchmarks.simulator.costs import Speeds, Wire
from benchmarks.simulator.decode import DecodeNode, Stream
from benchmarks.simulator.prefill import PrefillNode
from benchmarks.simulator.traffic import Request
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, block_keys
from router.mesh.nodes.ledger import Ledger
from router.mesh.routing.candidate import Demand, Rules
from router.mesh.routing.policy import choose_route


class Mesh(NamedTuple):
    prefill: Sequence[Speeds]
    decode: Sequence[Speeds]
    wire: Wire
    rules: Rules
    routers: int


@dataclass
class Outcome:
    request: Request
    predicted: float = math.inf
    ttft: float = math.inf
    mean_gap: float = math.inf
    decision_seconds: float = 0.0  # of real time
    links: int = 0  # the prefill nodes on its route


def simulate(mesh: Mesh, trace: Sequence[Request], drain_seconds: float) -> list[Outcome]:
    outcomes, _ = simulate_nodes(mesh, trace, drain_seconds)
    return outcomes


def simulate_nodes(
    mesh: Mesh, trace: Sequence[Request], drain_seconds: float
) -> tuple[list[Outcome], list[PrefillNode]]:
    """Plays the trace, and also returns the prefill nodes as it has left them."""
    clock = Clock()
    prefills = {f"p{i}": PrefillNode(clock, s, mesh.wire) for i, s in enumerate(mesh.prefill)}
    decodes = {f"d{i}": DecodeNode(clock, s, mesh.wire) for i, s in enumerate(mesh.decode)}
    routers = [_Router(clock, prefills, decodes, mesh.rules) for _ in range(mesh.routers)]
    outcomes = [Outcome(request) for request in trace]
    for index, (outcome, router) in enumerate(zip(outcomes, itertools.cycle(routers))):
        clock.at(outcome.request.at, partial(router.send, str(index), outcome))
    clock.run(until=trace[-1].at + drain_seconds)
    return outcomes, list(prefills.values())


class _Router:
    def __init__(
        self,
        clock: Clock,
        prefills: dict[str, PrefillNode],
        decodes: dict[str, DecodeNode],
        rules: Rules,
    ) -> None:
        self._clock, self._prefills, self._decodes, self._rules = clock, prefills, decodes, rules
        self._turns = itertools.count()
        self._ledgers = {name: Ledger(name) for name in (*prefills, *decodes)}
        for name, node in (*prefills.items(), *decodes.items()):
            node.ledgers.append(self._ledgers[name])

    def send(self, request_id: str, outcome: Outcome) -> None:
        request, now, ledgers = outcome.request, self._clock.now, self._ledgers
        tokens = request.tokens()
        gc.disable()  # the simulator's heap is not a router's
        started = time.perf_counter()
        keys = block_keys(tokens, b"")
        demand = Demand(
            tokens=len(tokens),
            length=len(tokens) + request.output,
            keys=keys[: (len(tokens) - 1) // BLOCK_TOKENS],
            arrival=now,
        )
        prefills = [ledgers[name].candidate() for name in self._prefills]
        decodes = [ledgers[name].candidate() for name in self._decodes]
        route = choose_route(demand, prefills, decodes, self._rules, now, next(self._turns))
        outcome.decision_seconds = time.perf_counter() - started
        gc.enable()
        assert route
        outcome.predicted = route.ttft_seconds
        outcome.links = len(route.chain)
        booked = [ledgers[leg.node.address] for leg in route.legs]
        for ledger in booked:
            ledger.book(request_id, demand, route, now)

        def on_first_token() -> None:
            outcome.ttft = self._clock.now - now
            for ledger in booked:
                ledger.release(request_id)

        def on_end() -> None:
            outcome.mean_gap = (self._clock.now - now - outcome.ttft) / max(request.output - 1, 1)

        stream = Stream(
            request_id=request_id,
            tokens=tokens,
            arrival=now,
            salt=b"",
            keys=keys,
            remote=route.prefill is not None,
            max_stall=self._rules.max_stall_seconds,
            expected_at=now + route.ttft_seconds,
            output_left=request.output,
            source=self._prefills.get(route.prefill_name),
            chain=[(self._prefills[leg.node.address], leg.end) for leg in route.upstream],
            on_first_token=on_first_token,
            on_end=on_end,
        )
        self._decodes[route.decode.node.address].add(stream)
