"""Starts `kvrelay serve`."""

import dataclasses
import os
import secrets
from contextlib import ExitStack

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.signals import Hangups
from launcher.arguments.configuration import Configuration
from launcher.arguments.flags import environment_without_flags
from launcher.logs import log_as
from launcher.placement.nodes import place_node
from launcher.placement.topology import read_topology
from launcher.processes.children import Children
from launcher.processes.ports import reserved_port
from launcher.serve.loader import Loader
from launcher.serve.managed_model import Machine
from launcher.serve.planner import Planner
from launcher.serve.supervisor import Supervisor
from launcher.settings import ServeSettings
from router.settings import RouterSettings


def run(configuration: Configuration[ServeSettings]) -> None:
    """Run a router with prefill and decode nodes, all on this machine. MODEL may be several."""
    settings = configuration.shared
    log_as("serve", settings)
    hangups = Hangups()
    settings.public_tls()
    if settings.cpus:
        place_node(read_topology(), settings.cpus)  # refuses CPUs that are not there
        os.sched_setaffinity(0, settings.cpus)  # the router inherits it
    planner = Planner(read_topology(), settings.max_memory_bytes)
    planner.check(configuration)

    with ExitStack() as resources:
        router = _router_settings(settings, resources)  # before a long download
        change = planner.plan(configuration, running=[])
        # A file without a name, which goes with the last process that has it open.
        marks = os.memfd_create("kvrelay-core-marks")
        resources.callback(os.close, marks)
        with Children(environment_without_flags(ServeSettings), settings.drain_timeout) as children:
            assert router.mesh_token
            machine = Machine(
                children, planner.topology, planner.free_bytes, marks, router.mesh_token
            )
            supervisor = Supervisor(router, planner, Loader(machine, change.budget), children)
            supervisor.start(change)
            supervisor.keep_serving(configuration, hangups)


def _router_settings(settings: ServeSettings, resources: ExitStack) -> RouterSettings:
    """Reserves the public ports, and returns the settings of the router's process."""
    if settings.port == settings.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {settings.port}. Change one of them.")
    return dataclasses.replace(
        settings.for_role(RouterSettings),
        port=resources.enter_context(reserved_port(settings.host, settings.port)),
        grpc_port=resources.enter_context(reserved_port(settings.host, settings.grpc_port)),
        mesh_token=secrets.token_urlsafe(32),  # other users of this machine can reach loopback too
        node_metrics=True,
    )
