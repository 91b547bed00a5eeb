"""`kvrelay serve`: a whole mesh on one machine, with each role in a process of its own."""

import dataclasses
import logging
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from decode_node.settings import DecodeSettings
from decode_node.speculation.checkpoint import fetch_draft
from decode_node.speculation.config import draft_model_config
from engine.devices.choice import Probe
from engine.settings import EngineSettings
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.weight_files import checked_weight_paths
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from launcher.arguments.flags import environment_without_flags
from launcher.logs import log_as
from launcher.placement import beside_gpu
from launcher.placement.nodes import place_beside_gpu, place_mesh, place_node
from launcher.placement.ranks import place_ranks, place_split_mesh
from launcher.placement.topology import Topology, read_topology
from launcher.processes.children import Children
from launcher.processes.ports import reserved_port
from launcher.processes.ranks import check_ranks
from launcher.processes.router_client import RouterClient
from launcher.settings import ServeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_LOOK_SECONDS = 2  # between looks for a node that the router refuses


def run(settings: ServeSettings) -> None:
    """Run a router with prefill and decode nodes, all on this machine."""
    log_as("serve", settings)
    _check_router(settings)
    # Other users of this machine can reach loopback too.
    settings = dataclasses.replace(settings, mesh_token=secrets.token_urlsafe(32))
    topology = read_topology()
    settings, probe = beside_gpu.settle_device(settings, topology)
    check_ranks(settings)
    if (ranks := settings.tensor_parallel_size) > 1:  # refuses too few CPUs, before a download
        place_ranks(topology, place_node(topology, settings.cpus, ranks), ranks)
    if settings.cpus:
        os.sched_setaffinity(0, settings.cpus)  # the router inherits it

    with ExitStack() as resources:
        settings = _reserve_public_ports(settings, resources)  # before a long download
        settings = _fetch_model(settings)
        if settings.device != "cpu":
            settings = beside_gpu.count_prefill_nodes(settings, probe)
        with Children(environment_without_flags(ServeSettings), settings.drain_timeout) as children:
            settings = _start_nodes(settings, topology, probe, children, resources)
            router = settings.for_role(RouterSettings, node_metrics=True)
            children.start("router", "router", router)
            _supervise(RouterClient(router), children)


def _check_router(settings: ServeSettings) -> None:
    """Checks the router's flags, so that a bad one does not cost a download and a load first."""
    # Imported late, so that --help does not pay for them.
    from router.model.dialect import check_parsers
    from router.model.sampling_defaults import sampling_overrides

    settings.public_tls()
    sampling_overrides(settings)
    check_parsers(settings.tool_call_parser, settings.reasoning_parser)


def _reserve_public_ports(settings: ServeSettings, resources: ExitStack) -> ServeSettings:
    if settings.port == settings.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {settings.port}. Change one of them.")
    return dataclasses.replace(
        settings,
        port=resources.enter_context(reserved_port(settings.host, settings.port)),
        grpc_port=resources.enter_context(reserved_port(settings.host, settings.grpc_port)),
    )


def _fetch_model(settings: ServeSettings) -> ServeSettings:
    """Downloads once for all. Children get the folder, and the API keeps the name."""
    weights = settings.load_format != "dummy"
    check = partial(_refuse_unsupported, ranks=settings.tensor_parallel_size)
    if draft := draft_model_config(settings.speculative_config):  # refused before a long download
        fetched = fetch_draft(settings, draft, check)
        settings = dataclasses.replace(settings, speculative_config=fetched.as_json())
    checkpoint = Checkpoint.of(settings, weights=weights, check=check)
    checkpoint.config_digest()  # one error here, instead of one from each child
    if weights:
        checked_weight_paths(checkpoint)
    return dataclasses.replace(
        settings,
        model=str(checkpoint.folder),
        model_root=settings.model,
        revision=None,
    )


def _refuse_unsupported(config: dict[str, Any], ranks: int) -> None:
    """Refuses a model before its weights are downloaded. Only that is worth loading torch."""
    from engine.backends.ranks.split import check_fit
    from engine.loading.opened_model import supported_config

    check_fit(supported_config(config).record(), ranks)


def _start_nodes(
    settings: ServeSettings,
    topology: Topology,
    probe: Probe,
    children: Children,
    resources: ExitStack,
) -> ServeSettings:
    """Starts the nodes, and returns the settings with their addresses filled in."""
    place = place_mesh if settings.device == "cpu" else place_beside_gpu
    if settings.tensor_parallel_size > 1:
        place = partial(place_split_mesh, ranks=settings.tensor_parallel_size)
    mesh = place(topology, settings.cpus, settings.prefill_nodes, settings.decode_nodes)
    if not mesh.prefill:  # no KV will come, so none needs pinned memory to wait in
        settings = dataclasses.replace(settings, kv_staging_bytes=1)
    # A file without a name, which goes with the last process that has it open.
    marks = os.memfd_create("kvrelay-core-marks")
    resources.callback(os.close, marks)
    free = free_memory_bytes()
    roles = [("prefill", PrefillSettings, mesh.prefill), ("decode", DecodeSettings, mesh.decode)]
    addresses: dict[str, list[str]] = {"prefill": [], "decode": []}
    for role, role_settings, placements in roles:
        for index, placement in enumerate(placements):
            port = resources.enter_context(reserved_port(_LOOPBACK))
            node: EngineSettings = settings.for_role(
                role_settings,
                host=_LOOPBACK,
                port=port,
                kernels=beside_gpu.kernels_of(role, settings),
                local_nodes=mesh.cpu_nodes or 1,
                free_memory_bytes=free,
                weight_copies=mesh.pools,
                cpus=placement.cpus,
                borrow_cpus=placement.borrow_cpus or None,
                pin_threads=placement.pin_threads,
                core_marks=f"/proc/self/fd/{marks}",
            )
            card = beside_gpu.card_of(index, settings.device, probe) if role == "decode" else {}
            children.start(f"{role} node on port {port}", role, node, [marks], card)
            addresses[role].append(f"{_LOOPBACK}:{port}")
    return dataclasses.replace(
        settings, prefill=tuple(addresses["prefill"]), decode=tuple(addresses["decode"])
    )


def _supervise(client: RouterClient, children: Children) -> NoReturn:
    """Keeps the mesh serving, until this process is told to stop.

    A child that restarts reads the model's files anew. If they have changed, it and the router
    disagree for good. When that leaves no decode node, only a restart of them all helps.
    """
    _wait_until_ready(client, children)
    _announce(client, children)
    while True:
        children.keep_running(_LOOK_SECONDS)
        decodes = [node for node in client.nodes() if node.role == "decode"]
        if decodes and all(node.refusal for node in decodes):
            log.warning("%s. Starting every process again", decodes[0].refusal)
            children.restart_all()
            _wait_until_ready(client, children)
            log.info("Serving again")


def _wait_until_ready(client: RouterClient, children: Children) -> None:
    """Raises SetupError if a child ends or is refused."""
    wanted = {*client.settings.prefill, *client.settings.decode}
    while True:
        nodes = client.nodes()
        if wanted <= {node.address for node in nodes if node.ready}:
            return
        for node in nodes:
            if node.refusal:
                raise SetupError(f"{node.refusal}. Did the model's files change during the start?")
        children.watch()


def _announce(client: RouterClient, children: Children) -> None:
    router = client.settings
    log.info("Warming up")
    thread = ThreadPoolExecutor(1)  # so that this one can still be told to stop
    warming = thread.submit(client.warm_up)
    thread.shutdown(wait=False)
    while not warming.done():
        children.watch()
    if warming.exception():
        children.watch()  # a child that has ended is the better explanation
    curl = warming.result()
    where = f"{client.url} (gRPC on port {router.grpc_port})"
    print(f"\nServing {router.model_name} at {where}. Try:\n\n  {curl}\n", flush=True)
