"""What every front calls: admits a request, and finds the deployment that answers it."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial

from kvrelay.internal.checkpoint.task import Task
from kvrelay.internal.net.keys import AcceptedKeys
from kvrelay.internal.net.membership import Membership
from router.catalogue import Catalogue
from router.deployment import Deployment
from router.errors import ShuttingDown, Unavailable
from router.lineup import IN_SERVICE, Lineup, Listing
from router.mesh.nodes.pool import NodePool
from router.model.served_model import Model
from router.requests.admission import Admission, Ticket
from router.requests.request import Arrival
from router.settings import RouterSettings
from router.telemetry.metrics import RouterMetrics
from router.work.helpers import ForkServer
from router.work.workers import Workers

# Returns the `model` of a front's raw request. It must pickle.
NameReader = Callable[[bytes], str]


class Service:
    """Starts to look for its nodes at once, and goes on until it is closed."""

    def __init__(
        self,
        settings: RouterSettings,
        models: Mapping[Listing, Model],
        fork_server: ForkServer | None,
    ) -> None:
        self.pool = NodePool(Membership.of(settings))
        self.workers = Workers(fork_server, self.pool.streaming_cpus)
        self.admission = Admission(settings, self.pool.clock)
        self.metrics = RouterMetrics(self.pool, of_nodes=settings.node_metrics)
        self.keys = AcceptedKeys(settings.api_key, "The API key is missing or wrong.")
        self.catalogue = Catalogue(self.pool, self.metrics, self.workers)
        self.catalogue.serve(models)
        self._fit_admission()
        self.metrics.watch(self.catalogue.by_model_name)
        self._draining = False

    def admit(self, arrival: Arrival) -> AbstractContextManager[Ticket]:
        """Returns the block that a request stays in, from its first byte to its answer's last."""
        if self._draining:
            raise ShuttingDown
        return self.admission.admit(arrival)

    async def deployment_for(
        self, ticket: Ticket, raw: bytes, read_name: NameReader, task: Task | None
    ) -> Deployment:
        """Returns the deployment that a request names, once it is loaded. See Catalogue.acquire."""
        listed = set(self.catalogue.by_name().values())
        only = listed.pop() if len(listed) == 1 else None
        if only and not only.listing.hold and task in (None, only.model.task):
            name = ""  # the model checks it as it reads the request, which saves reading that twice
        else:
            name = await self.workers.run(ticket.key, len(raw), partial(read_name, raw))
        return await self.catalogue.acquire(ticket, name, task)

    async def update(self, lineup: Lineup) -> None:
        """Takes new models, nodes and keys. If it raises SetupError, nothing has changed."""
        await self.catalogue.update(lineup.listings)
        self._fit_admission()
        self.keys.replace(lineup.settings.api_key)

    def check_serving(self) -> None:
        """Raises unless some model can serve, at once or after a load."""
        if self._draining:
            raise ShuttingDown
        if not self._can_serve():
            first = self.catalogue.find("", None)
            first.registry.check_serving()
            raise Unavailable(f"{first.model.name} is not ready. GET /mesh says why.")

    async def serving_changes(self) -> AsyncIterator[bool]:
        """Yields whether some model can serve, at once and after each change. For one reader."""
        while True:
            self.pool.changed.clear()
            yield self._can_serve() and not self._draining
            await self.pool.changed.wait()

    def begin_drain(self) -> None:
        """Makes health checks fail. Open requests are still routed."""
        self._draining = True
        self.catalogue.stop_waiting()
        self.pool.changed.set()

    async def close(self) -> None:
        """Ends the open streams with an error."""
        self.begin_drain()
        self.catalogue.close()
        await self.pool.close()

    def _fit_admission(self) -> None:
        if self.catalogue.picture_models():
            self.admission.allow_pictures()

    def _can_serve(self) -> bool:
        return any(each.state in IN_SERVICE for each in self.catalogue)
