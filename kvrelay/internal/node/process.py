"""A node's life as a process: it serves until it is signalled, and then drains."""

import asyncio
import faulthandler
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext

import uvloop

from kvrelay.internal.host.signals import StopSignals, let_tasks_unwind, wait_until
from kvrelay.internal.node.base import Node

log = logging.getLogger(__name__)

# A node that hangs for so long prints its threads' stacks and exits with 1, to be started again.
# It must leave time for that within a router's default --resume-timeout.
_FATAL_SECONDS = 15
# For the streams that are moved to tell their routers so.
_HANDOVER_SECONDS = 1

# Raises SIGUSR1 and exits with 1, unless it is called again within so many seconds of running.
HangTimer = Callable[[float], None]


def run_until_signalled(node: Node, host: str, port: int, set_hang_timer: HangTimer) -> None:
    async def main() -> None:
        signals = StopSignals()
        alive = asyncio.create_task(_die_if_hung(node, set_hang_timer))
        async with node.serving(host, port) as address, _http(node, address):
            fields = {"address": address, "model": node.settings.model_source}
            log.info("Ready on %(address)s, with %(model)s", fields)
            await signals.wait()
            await node.begin_drain()
            await signals.let_finish(node.unfinished_work, node.settings.drain_timeout)
            node.end_drain()
            await wait_until(lambda: not node.unfinished_work(), _HANDOVER_SECONDS)
            alive.cancel()  # its timer runs on, in case the compute thread never ends
        await let_tasks_unwind()

    # Between steps the compute thread needs the GIL, and by default would wait up to 5 ms for it.
    sys.setswitchinterval(0.0005)
    uvloop.run(main())


def _http(node: Node, address: str) -> AbstractAsyncContextManager[object]:
    if not (port := node.settings.metrics_port):
        return nullcontext()
    from kvrelay.internal.node.http import serve_node_http  # most nodes need no HTTP library

    return serve_node_http(node, int(address.rpartition(":")[2]), port)


async def _die_if_hung(node: Node, set_hang_timer: HangTimer) -> None:
    """Keeps putting off a timer that ends the process, unless the node is stuck.

    The timer is a native thread, so it also fires if the GIL is never released.
    """
    faulthandler.register(signal.SIGUSR1)
    while True:
        if not node.watchdog.stuck:
            set_hang_timer(_FATAL_SECONDS)
        await asyncio.sleep(1)
