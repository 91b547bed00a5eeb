"""Reaches the routers from outside the cluster, through their Service."""

import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from deployment.checking import Client, Json, eventually
from deployment.kubernetes.namespace import TIMEOUT, Namespace

# `kubectl port-forward` picks one pod and stays with it. So it goes to a pod that runs this, which
# opens each connection to the Service, as a client in the cluster does.
RELAY = """
import asyncio, contextlib, signal, sys

async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()

async def relay(from_client, to_client):
    with contextlib.closing(to_client):
        from_router, to_router = await asyncio.open_connection("kvrelay", 8000)
        await asyncio.gather(copy(from_client, to_router), copy(from_router, to_client))

async def main():
    server = await asyncio.start_server(relay, "127.0.0.1", 8000)
    await server.serve_forever()

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
asyncio.run(main())
"""


@contextmanager
def through_the_service(namespace: Namespace) -> Iterator[Client]:
    """Starts the relay, in a pod with a router's image and restrictions."""
    router = next(iter(namespace.ready_pods("router").values()))["spec"]
    container = {key: router["containers"][0][key] for key in ("name", "image", "securityContext")}
    container["command"] = ["python", "-IS", "-c", RELAY]
    container["resources"] = {"requests": {"cpu": "50m", "memory": "64Mi"}}
    spec = {key: router.get(key) for key in ("securityContext", "imagePullSecrets", "tolerations")}
    spec["containers"] = [container]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "relay"}, "spec": spec}
    namespace.kubectl("create", "--filename=-", stdin=pod)
    namespace.kubectl("wait", "--for=condition=Ready", "pod/relay", TIMEOUT)
    eventually(lambda: is_listening(namespace, pod), "a relay to the Service has started")

    command = [*namespace.command, "port-forward", "--address=127.0.0.1", "pod/relay", ":8000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            assert forward.stdout
            address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())
            if not address:
                raise SystemExit("FAILED: kubectl cannot forward a port")
            # It writes a line for each connection, and would stall on a full pipe.
            threading.Thread(target=forward.stdout.read, daemon=True).start()
            yield Client(f"http://{address[0]}")
        finally:
            forward.terminate()


def is_listening(namespace: Namespace, pod: Json) -> bool:
    return f":{8000:X} " in namespace.shell(pod, "cat /proc/net/tcp")
