"""Divides a host's cores among the nodes that share a --claims-dir, as they come and go."""

import logging
import threading
import time
from collections.abc import Callable

from kvrelay.internal.host.claims import Claim, Claims
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import Placement, Tenant, choose_pool, divide_host
from launcher.placement.topology import Topology

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class CoreClaim:
    def __init__(self, folder: str, role: str, topology: Topology, given: CpuList | None) -> None:
        self._claims = Claims(folder, "cores")
        with self._claims.deciding() as others:
            self._pool = choose_pool(topology, given, role, [_tenant(each) for each in others])
            self._claims.hold({"role": role, "pool": self._pool})
        self._own = self._share()

    @property
    def placement(self) -> Placement:
        others = CpuList(sorted(set(self._pool) - set(self._own)))
        return Placement(self._own, others, pin_threads=True)

    def follow(self, assign: Callable[[CpuList], None]) -> None:
        """Starts a thread that calls `assign` with each new share."""

        def poll() -> None:
            while True:
                if (own := self._share()) != self._own:
                    self._own = own
                    log.info("CPUs: now %s, since a node has come or gone", own)
                    assign(own)
                time.sleep(_POLL_SECONDS)

        threading.Thread(target=poll, daemon=True).start()

    def _share(self) -> CpuList:
        tenants = {name: _tenant(claim) for name, claim in self._claims.live().items()}
        shares = dict(zip(tenants, divide_host(list(tenants.values())), strict=True))
        # Its own claim is missing if someone has emptied the folder.
        return shares.get(self._claims.name) or CpuList(sorted(self._pool))


def _tenant(claim: Claim) -> Tenant:
    return Tenant(claim["role"], tuple(claim["pool"]))
