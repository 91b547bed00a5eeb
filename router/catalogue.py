"""The deployments of a router by name, as they are added, swapped and removed."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence

from kvrelay.internal.checkpoint.task import ENCODER_TASKS, Task
from kvrelay.internal.errors import SetupError
from router.deployment import Deployment
from router.errors import InvalidRequest, NotFound, ShuttingDown, Unavailable
from router.lineup import Listing, Usage, check_distinct
from router.mesh.nodes.node import Node
from router.mesh.nodes.pool import NodePool
from router.mesh.nodes.registry import Registry
from router.model.served_model import Model
from router.requests.admission import Ticket
from router.telemetry.metrics import Metrics, RouterMetrics
from router.work.workers import Workers

logger = logging.getLogger(__name__)

_VERBS: dict[Task, str] = {
    "generate": "generate text",
    "embed": "embed",
    "score": "rerank",
    "transcribe": "transcribe",
}
_SWEEP_SECONDS = 0.1


def check_nodes(listing: Listing, model: Model) -> None:
    """Raises SetupError if no address is given at which the model's nodes could be."""
    role = "prefill" if model.task in ENCODER_TASKS else "decode"
    if not (listing.hold or getattr(listing.settings, role)):
        raise SetupError(
            f"A router needs a {role} node for {model.name}. Give at least one --{role} HOST:PORT."
        )


def _refusal(node: Node, model: Model) -> str:
    """Says why a node cannot serve all of a model, as when it has read newer files."""
    if node.is_refused:
        return str(node.reason)
    lacking = [name for name, each in model.adapters.items() if each.digest not in node.adapters]
    if lacking and node.state == "ready":
        return f"without the router's version of the adapter {lacking[0]}"
    return ""


class Catalogue:
    """In a swap two deployments have one name, and the successor takes it once it is ready."""

    def __init__(self, pool: NodePool, metrics: RouterMetrics, workers: Workers) -> None:
        self._pool = pool
        self._metrics = metrics
        self._workers = workers
        self._listed: list[Deployment] = []
        self._draining: list[Deployment] = []  # these have lost their names, and finish requests
        self._waiting: dict[Ticket, Deployment] = {}  # for a load
        self._changed = asyncio.Event()
        self._stopping = False
        self._updating = asyncio.Lock()
        self._sweeper = asyncio.create_task(self._sweep())

    def __iter__(self) -> Iterator[Deployment]:
        return iter(self._listed + self._draining)

    @property
    def listings(self) -> list[Listing]:
        return [deployment.listing for deployment in self._listed]

    def by_name(self) -> dict[str, Deployment]:
        """Returns the deployment that answers to each name, in the lineup's order."""
        chosen: dict[str, Deployment] = {}
        for deployment in self._listed:
            for name in deployment.names:
                first = chosen.setdefault(name, deployment)
                if first.state != "ready" and deployment.state == "ready":
                    chosen[name] = deployment
        return chosen

    def by_model_name(self) -> dict[str, Deployment]:
        """Returns each deployment that has a name, by its first one."""
        return {name: each for name, each in self.by_name().items() if name == each.model.name}

    def picture_models(self) -> list[str]:
        """Returns the names of the models that take pictures."""
        return [name for name, each in self.by_model_name().items() if each.model.pictures]

    def find(self, name: str, task: Task | None) -> Deployment:
        """Returns the named deployment, or without a name the first that can do the task.

        Any model can do no task, such as counting tokens. One that generates then comes first,
        since it would answer the request whose tokens are counted.
        """
        named = self.by_name()
        able = [each for each in named if task in (None, named[each].model.task)]
        able.sort(key=lambda each: named[each].model.task != "generate")
        if name and name not in named:
            served = " or ".join(map(repr, able or named))
            lead = "The served one is" if len(set(named.values())) == 1 else "Use"
            raise NotFound(
                f"The model {name[:200]!r} is not served here. {lead} {served}.",
                param="model",
                code="model_not_found",
            )
        if name in able or (able and not name):
            return named[name or able[0]]
        assert task
        verb = _VERBS[task]
        advice = f"Use {' or '.join(map(repr, able))}." if able else f"No model here can {verb}."
        problem = f"The model {name!r} cannot {verb}. " if name else ""
        # As for a route that is not served, which is how clients find out that none embeds.
        error = InvalidRequest if able or task == "generate" else NotFound
        raise error(problem + advice, param="model", code="model_not_supported")

    async def acquire(self, ticket: Ticket, name: str, task: Task | None) -> Deployment:
        """Finds a deployment, waits until it is loaded, and keeps it until the ticket closes.

        A request without a task needs no node, and so loads nothing.
        """
        deployment = self.find(name, task)
        try:
            while task and deployment.listing.hold:
                if self._stopping:
                    raise ShuttingDown
                if failure := deployment.listing.failure:
                    message = f"The model {deployment.model.name!r} cannot be loaded: {failure}"
                    raise Unavailable(message, code="model_load_failed")
                self._waiting[ticket] = deployment
                await self._changed.wait()
                deployment = self.find(name, task)
        finally:
            self._waiting.pop(ticket, None)
        ticket.resources.enter_context(deployment.serving(ticket, on_nodes=task is not None))
        return deployment

    async def update(self, listings: Sequence[Listing]) -> None:
        """Reads the files of the new models, and then serves these. An error changes nothing."""
        async with self._updating:
            try:
                self.serve({listing: await self._model_of(listing) for listing in listings})
            finally:
                await self._workers.keep_only({each.listing.key for each in self})

    def serve(self, models: Mapping[Listing, Model]) -> None:
        """Serves these models from now on. Any other finishes its open requests."""
        known = {each.listing.key: each for each in self}
        check_distinct([listing.settings for listing in models if not listing.replaced])
        self._listed = []
        for listing, model in models.items():
            deployment = known.pop(listing.key, None) or self._deploy(listing, model)
            deployment.listing = listing
            deployment.registry.name_nodes(listing.settings)
            self._listed.append(deployment)
        self._draining = list(known.values())
        self._pool.serve([each.registry for each in self])
        self._wake_waiters()

    def usage(self) -> dict[str, Usage]:
        return {each.listing.key: self._usage_of(each) for each in self}

    def stop_waiting(self) -> None:
        """Refuses the requests that wait for a load, since the router is stopping."""
        self._stopping = True
        self._wake_waiters()

    def close(self) -> None:
        self.stop_waiting()
        self._sweeper.cancel()
        for deployment in self:
            deployment.registry.close()

    async def _model_of(self, listing: Listing) -> Model:
        model = await self._workers.load(listing.key, listing.settings)
        check_nodes(listing, model)
        return model

    def _deploy(self, listing: Listing, model: Model) -> Deployment:
        registry = Registry(model.fingerprint, listing.settings, self._pool.clock)
        self._workers.add(listing.key, model)
        metrics = Metrics(model.name, self._metrics)
        return Deployment(listing, model, registry, metrics, self._workers, self.picture_models)

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _usage_of(self, deployment: Deployment) -> Usage:
        waiting = (ticket for ticket, wanted in self._waiting.items() if wanted is deployment)
        listed = (node for node in self._pool if deployment.registry.lists(node))
        refusals = {node.address: _refusal(node, deployment.model) for node in listed}
        return Usage(
            open_requests=deployment.open_requests,
            waiting_since=min((ticket.arrival.at for ticket in waiting), default=None),
            last_used=deployment.last_used,
            ready=frozenset(node.address for node in deployment.registry if node.state == "ready"),
            refusals={address: reason for address, reason in refusals.items() if reason},
        )

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._end_finished_swaps()
            if not self._updating.locked():  # or it may be about to list one of them again
                await self._drop_drained()
            for deployment in self:
                if deployment.state == "unloading" or deployment in self._draining:
                    self._evict_stalled(deployment)

    def _end_finished_swaps(self) -> None:
        """Lets a replaced deployment drain, once no name depends on it."""
        if not any(each.listing.replaced for each in self._listed):
            return
        current = [each for each in self._listed if not each.listing.replaced]
        awaited = {name for each in current if each.state != "ready" for name in each.names}
        for deployment in [each for each in self._listed if each.listing.replaced]:
            if awaited.isdisjoint(deployment.names):
                logger.info("The name %s has moved to the new model", deployment.model.name)
                self._listed.remove(deployment)
                self._draining.append(deployment)

    async def _drop_drained(self) -> None:
        drained = [each for each in self._draining if not each.tickets]
        if not drained:
            return
        async with self._updating:
            for deployment in drained:
                self._draining.remove(deployment)
                deployment.registry.close()
            self._pool.serve([each.registry for each in self])
            await self._workers.keep_only({each.listing.key for each in self})

    def _evict_stalled(self, deployment: Deployment) -> None:
        """Ends the requests whose clients have stopped reading, which would keep it for ever."""
        for ticket in list(deployment.tickets):
            ticket.evict_if_stalled(deployment.listing.settings.drain_timeout)
