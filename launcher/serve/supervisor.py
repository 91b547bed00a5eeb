"""Keeps the router and the models in step, and changes the models whole or not at all."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NoReturn, TypeVar

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.signals import Hangups
from launcher.arguments.configuration import Configuration
from launcher.processes.children import Child, Children
from launcher.serve.loader import Loader
from launcher.serve.managed_model import ManagedModel
from launcher.serve.planner import Change, Planner
from launcher.serve.residency import fits
from launcher.serve.router_client import RouterClient
from launcher.settings import ServeSettings
from router.lineup import Lineup, Usage, UsageReport
from router.settings import RouterSettings, check_reloadable

log = logging.getLogger(__name__)

T = TypeVar("T")


class Supervisor:
    """Use it from the main thread, which alone may start children."""

    def __init__(
        self, router: RouterSettings, planner: Planner, loader: Loader, children: Children
    ) -> None:
        self._settings = router
        self._planner = planner
        self._loader = loader
        self._children = children
        self._router: Child = children.start("router", "router", router)
        self._lineup = Lineup(router, ())
        self._is_serving = False

    def start(self, change: Change) -> None:
        """Loads the first models, and says where they are served, or raises SetupError."""
        self._change_to(change)
        log.info("Warming up")
        client = RouterClient(self._settings)
        loaded = [model for model in self._listed() if model.phase == "loaded"]
        curls = self._meanwhile(lambda: [client.warm_up(m.name, m.plan.task) for m in loaded])
        names = ", ".join(model.name for model in self._listed())
        where = f"{client.url} (gRPC on port {self._settings.grpc_port})"
        examples = "".join(f"  {curl}\n" for curl in curls)
        advice = "Open that URL in a browser, or try:"
        print(f"\nServing {names} at {where}. {advice}\n\n{examples}", flush=True)
        self._is_serving = True

    def keep_serving(
        self, configuration: Configuration[ServeSettings], hangups: Hangups
    ) -> NoReturn:
        """Goes on until this process is told to stop."""
        while True:
            self._step()
            if hangups.take():
                log.info("Reloading, on SIGHUP")
                try:
                    self._reload(configuration)
                except SetupError as error:
                    log.error("The reload failed, and nothing has changed: %s", error)

    def _reload(self, started_with: Configuration[ServeSettings]) -> None:
        running = [model.plan for model in self._listed()]
        current = dataclasses.replace(started_with.shared, api_key=self._settings.api_key)

        def read() -> tuple[tuple[str, ...], Change]:
            try:
                configuration = started_with.read_again()
                check_reloadable(current, configuration.shared)
                self._planner.check(configuration)
                return configuration.shared.api_key, self._planner.plan(configuration, running)
            except SetupError:
                raise
            except Exception as error:  # the models that are served must outlive any new files
                log.exception("The new configuration cannot be used")
                raise SetupError(type(error).__name__) from error

        keys, change = self._meanwhile(read)
        self._change_to(change)
        self._settings = dataclasses.replace(self._settings, api_key=keys)
        self._step_until_reported()
        names = ", ".join(model.name for model in self._listed())
        log.info("Reloaded. Models: %s. API keys: %d", names, len(keys))

    def _change_to(self, change: Change) -> None:
        """Starts the new models, then moves the names, and lets the old models drain."""
        loader = self._loader
        before = self._listed()
        budget_before = loader.budget
        running = {model.plan.version: model for model in before}
        after = [
            running.get(wanted.plan.version) or ManagedModel(wanted, loader.machine)
            for wanted in change.models
        ]
        added = [model for model in after if model not in before]
        outgoing = [model for model in before if model not in after]
        wanted_before = [model.wanted for model in after]
        for model, wanted in zip(after, change.models, strict=True):
            model.wanted = wanted
        loader.budget = change.budget
        loader.models += added
        self._stage(added, outgoing)
        try:
            self._try_out(added)
        except SetupError:
            loader.budget = dataclasses.replace(budget_before, sizes=change.budget.sizes)
            for model, wanted in zip(after, wanted_before, strict=True):
                model.wanted = wanted
            self._remove(added)
            raise
        finally:
            for model in outgoing:
                model.is_replaced = False
        self._remove(outgoing)
        for model in added:
            model.is_staged = False
        loader.models = after + [model for model in loader.models if model not in after]

    def _stage(self, added: Sequence[ManagedModel], outgoing: Sequence[ManagedModel]) -> None:
        """Chooses the new models to load now: the successors of loaded ones, and any that fit."""
        budget = self._loader.budget
        staying = [model for model in self._listed() if model.nodes and model not in outgoing]
        taken = [budget.taken(model.plan, model.extra_bytes) for model in staying]
        for model in sorted(added, key=lambda each: not each.wanted.pinned):
            names = set(model.plan.settings.all_names)
            replaced = [old for old in outgoing if names & set(old.plan.settings.all_names)]
            for old in replaced:
                old.is_replaced = True
            is_needed = model.wanted.pinned or any(old.nodes for old in replaced)
            if is_needed or fits([*taken, budget.least(model.plan)], budget.total):
                model.must_load = True
                taken.append(budget.taken(model.plan, budget.extra_bytes.get(model.plan.version)))

    def _try_out(self, added: Sequence[ManagedModel]) -> None:
        """Returns once the router has read the new models, and those to be loaded have been."""
        while True:
            self._step_until_reported()
            if error := self._router.latest.error:
                raise SetupError(error)
            for model in added:
                if model.failure:
                    raise SetupError(f"{model.name} cannot be loaded. {model.failure}")
            if not any(model.must_load for model in added):
                return

    def _remove(self, models: Sequence[ManagedModel]) -> None:
        for model in models:
            model.is_removed = True

    def _listed(self) -> list[ManagedModel]:
        return [model for model in self._loader.models if not model.is_removed]

    def _meanwhile(self, work: Callable[[], T]) -> T:
        """Does slow work on a thread that no exit waits for, and goes on supervising."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not outcome.done():
            self._step()
        return outcome.result()

    def _step_until_reported(self) -> None:
        while not self._step():
            pass

    def _step(self) -> bool:
        """Sends the lineup, waits a moment, and acts if the router has reported on it by then."""
        self._send_lineup()
        self._children.pause()
        if self._is_serving:
            self._router.keep_running()
        elif ending := self._router.ending:
            raise SetupError(f"{ending}, so the rest were stopped.")
        self._router.listen()
        report: UsageReport | None = self._router.latest
        if not report or report.number != self._lineup.number:
            self._start_first_models()
            return False
        for model in self._loader.models:
            self._take_report(model, report)
        if not report.error:  # or the router has not taken the lineup's holds
            self._loader.step()
        self._send_lineup()
        return True

    def _start_first_models(self) -> None:
        """Lets the nodes start while the router does, since no request can have come yet."""
        if all(model.is_staged for model in self._loader.models):
            self._loader.step()

    def _take_report(self, model: ManagedModel, report: UsageReport) -> None:
        model.usage = report.usage.get(model.key, Usage())
        if model.key in report.usage:
            return
        if not model.is_removed:
            model.keep_old_files(report.error)
        elif model.nodes and model.phase != "stopping":  # it has drained
            model.stop()

    def _send_lineup(self) -> None:
        listings = tuple(model.listing() for model in self._listed())
        lineup = Lineup(self._settings, listings, self._lineup.number)
        if lineup != self._lineup:
            self._lineup = dataclasses.replace(lineup, number=lineup.number + 1)
            self._router.tell(self._lineup)
