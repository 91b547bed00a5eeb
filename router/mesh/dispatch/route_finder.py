"""Gives the routing policy the mesh as it is now, less what has failed for the request."""

import itertools
import time
from dataclasses import replace

from router.errors import Overloaded
from router.mesh.dispatch.failures import Failures
from router.mesh.nodes.expectation import Role
from router.mesh.nodes.registry import Registry
from router.mesh.routing.candidate import Candidate, Demand, Rules
from router.mesh.routing.estimate import Route
from router.mesh.routing.policy import choose_encoder, choose_route


class RouteFinder:
    """It keeps nothing of a request, so one serves them all."""

    def __init__(self, registry: Registry, rules: Rules) -> None:
        self.registry = registry
        self.rules = rules
        # Apart, or calls that alternate between the roles would never reach half of the nodes.
        self._turns = {"prefill": itertools.count(), "decode": itertools.count()}

    def find(
        self, demand: Demand, failures: Failures, *, local_only: bool, leader: Route | None
    ) -> Route | None:
        """Returns the best route, or None if no nodes can take the request now.

        `leader` is a route on which the same prompt has just been computed.
        """
        rules = self.rules
        if demand.pictures:
            failures.check_sources()
        if local_only or failures.sources_exhausted:
            rules = rules._replace(disaggregate="never")
        if failures.chains_exhausted:
            rules = rules._replace(max_chain=1)
        broken_links = failures.broken_links | self.registry.broken_links()
        demand = replace(
            demand,
            broken_links=broken_links,
            barred_nodes=failures.barred_nodes,
            needs_prefill=failures.needs_prefill,
        )
        prefills = self._able_nodes("prefill", demand)
        decodes = self._able_nodes("decode", demand)
        now = time.monotonic()
        turn = next(self.registry.turns)

        if leader:
            # The node's status may not show the prompt yet, so the policy could go elsewhere.
            identity = leader.decode.node.identity
            holders = [n for n in decodes if n.identity == identity and n.caches_prefixes]
            sources = prefills if demand.pictures else []
            if route := choose_route(demand, sources, holders, rules, now, turn):
                return route
        failures.forgive_recovered(decodes)
        demands = [demand]
        if demand.pictures and broken_links:  # with no local route, such a link is a last resort
            demands.append(replace(demand, broken_links=frozenset()))
        for each, nodes in itertools.product(demands, failures.nodes_to_try(decodes)):
            if route := choose_route(each, prefills, nodes, rules, now, turn):
                return route
        return None

    def find_node(self, role: Role, demand: Demand, failures: Failures) -> Candidate | None:
        """Returns the best node for a call that needs no other, or None if none can take it now."""
        ready = self.registry.candidates(role)
        turn = next(self._turns[role])
        failures.forgive_recovered(ready)
        for nodes in failures.nodes_to_try(ready):
            if node := choose_encoder(demand, nodes, self.rules, time.monotonic(), turn):
                return node
        return None

    def check_worth_waiting(self, demand: Demand, failures: Failures) -> None:
        """Raises unless nodes for the request may yet become ready."""
        self.registry.check_expected(demand.length, demand.adapter)
        if demand.pictures:
            self.registry.check_expected_for_pictures("decode", demand.length, demand.adapter)
            self.registry.check_expected_for_pictures("prefill", demand.tokens - 1, demand.adapter)
        if not failures.num_attempts and self.rules.ttft_slo is not None:
            self.registry.check_serving()  # rather than wait past the limit

    def check_slo(self, predicted_ttft: float) -> None:
        """Raises a 429 if that time to first token is over --ttft-slo."""
        slo = self.rules.ttft_slo
        if slo is not None and predicted_ttft > slo:
            raise Overloaded(
                f"The first token would take about {predicted_ttft:.3g} s, and this server's limit "
                f"is {slo:g} s. Try again later, or with a shorter prompt.",
                code="ttft_slo_exceeded",
                retry_seconds=predicted_ttft - slo,
            )

    def _able_nodes(self, role: Role, demand: Demand) -> list[Candidate]:
        """Returns the ready nodes that have the request's adapter, and that take its pictures."""
        nodes = self.registry.candidates(role, demand.adapter)
        return [node for node in nodes if node.takes_pictures] if demand.pictures else nodes
