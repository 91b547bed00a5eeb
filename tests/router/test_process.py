import asyncio
import json
import re
import resource
import signal
import socket
import sys
from contextlib import ExitStack, suppress

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.rpc import open_channel
from kvrelay.internal.net.sockets import listen
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from router.lineup import Listing
from router.server import run, serving
from router.settings import RouterSettings
from tests.router.conftest import HELLO, refusal
from tests.support.paths import ROOT
from tests.support.scripted import hangs, until
from tests.support.waiting import wait_for

PROGRAM = """
import logging, sys
from kvrelay.internal.host.signals import Hangups
from router.server import run
from router.settings import RouterSettings

logging.basicConfig(level=logging.INFO, stream=sys.stdout)
logging.getLogger("router.telemetry.report").setLevel(logging.WARNING)  # a line for each request
settings = RouterSettings(model=sys.argv[1], decode=(sys.argv[2],), port=0, grpc_port=0)
run([settings], Hangups(), list)
print("loaded:", sorted({"torch", "transformers", "engine"} & set(sys.modules)))
"""


@pytest.fixture
async def process(rig, model_folder):
    node = await rig.add("decode")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-u", "-c", PROGRAM, model_folder, node.address),
        cwd=ROOT,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    yield process
    if process.returncode is None:
        process.kill()
        await process.wait()


async def read_addresses(process):
    """Returns the match of the HTTP and the gRPC address, once the node is ready."""
    log = ""
    while not (ports := re.search(r"at (http\S+), gRPC at (\S+)", log)) or "ready" not in log:
        line = await process.stdout.readline()
        assert line, log
        log += line.decode()
    return ports


@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
async def test_a_router_serves_without_torch_and_drains_until_a_further_sigint(rig, process, stop):
    [node] = rig.nodes
    ports = await read_addresses(process)
    path, body = "/v1/chat/completions", {"messages": HELLO}
    async with (
        httpx.AsyncClient(base_url=ports[1], trust_env=False) as http,
        open_channel(ports[2]) as channel,
    ):
        assert (await http.post(path, json=body)).status_code == 200
        go_on = asyncio.Event()

        async def slow(call):
            await go_on.wait()
            await call.finish()

        node.scripts = [slow, *[hangs(after=1)] * 3]
        finishing = asyncio.create_task(http.post(path, json=body))
        await until(lambda: len(node.calls) == 2)
        plain = asyncio.create_task(http.post(path, json=body))
        call = InferenceStub(channel).Generate(GenerateRequest(text="Hi"))
        async with http.stream("POST", path, json=body | {"stream": True}) as streamed:
            await until(lambda: len(node.calls) == 5)
            process.send_signal(stop)
            assert b"Draining" in await process.stdout.readline()
            refusal(await http.get("/health"), 503)
            assert "shutting down" in refusal(await http.post(path, json=body), 503)
            process.terminate()  # as a supervisor may, and it changes nothing
            await asyncio.sleep(0.2)
            go_on.set()
            assert (await finishing).status_code == 200
            process.send_signal(signal.SIGINT)
            last = [line async for line in streamed.aiter_lines() if line][-1]
        assert "shutting down" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert "shutting down" in refusal(await plain, 503)
        with pytest.raises(grpc.aio.AioRpcError, match="shutting down"):
            _ = [response async for response in call]

    rest, _ = await process.communicate()
    assert (process.returncode, rest.decode()) == (0, "loaded: []\n")


async def test_a_draining_router_lets_go_of_connections_so_that_a_balancer_moves_them(rig, process):
    [node] = rig.nodes
    ports = await read_addresses(process)
    url = httpx.URL(ports[1])
    go_on = asyncio.Event()

    async def slow(call):
        await go_on.wait()
        await call.finish()

    async def post():
        reader, writer = await asyncio.open_connection(url.host, url.port)
        connections.callback(writer.close)
        body = b'{"prompt": "Hi"}'
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 16\r\n\r\n" + body
        )
        return reader

    with ExitStack() as connections:
        async with open_channel(ports[2]) as channel, asyncio.timeout(20):
            idle = await post()
            await idle.readuntil(b"usage")
            node.scripts = [slow, slow, hangs(after=1)]
            busy = await post()
            stub = InferenceStub(channel)
            call = stub.GenerateWhole(GenerateRequest(text="Hi"))
            await until(lambda: len(node.calls) == 3)
            await post()  # which keeps the router draining
            await until(lambda: len(node.calls) == 4)
            process.terminate()

            await idle.read()  # to its end
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            assert (await (await post()).read()).startswith(b"HTTP/1.1 503")
            health = await HealthStub(channel).Check(HealthCheckRequest(), wait_for_ready=True)
            assert health.status == HealthCheckResponse.NOT_SERVING
            go_on.set()
            assert (await busy.read()).startswith(b"HTTP/1.1 200")
            assert (await call).choices
            assert process.returncode is None


@pytest.mark.parametrize(
    "front", [1, pytest.param(2, marks=pytest.mark.slow)], ids=["http", "grpc"]
)
async def test_a_router_says_when_it_is_out_of_files_and_serves_again_afterwards(process, front):
    async def read_until(pattern):
        while not (found := re.search(pattern, line := (await process.stdout.readline()).decode())):
            assert line
        return found

    ports = await read_until(r"at http\S+:(\d+), gRPC at \S+:(\d+)")
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (64, 64))
    with ExitStack() as connections:
        for _ in range(64):
            connections.enter_context(socket.create_connection(("127.0.0.1", int(ports[front]))))
        await asyncio.wait_for(read_until("at its limit of 64 open files.*ulimit -n"), 20)

    def serves():
        with suppress(httpx.TransportError):  # until it has closed its ends
            live = httpx.get(f"http://127.0.0.1:{ports[1]}/live", trust_env=False, verify=False)
            return live.status_code == 200

    await asyncio.to_thread(wait_for, serves, 30, 0.2)


@pytest.mark.parametrize(
    ("decode", "cause"), [((), "--decode"), (("localhost",), "HOST:PORT"), (("a:0",), "HOST:PORT")]
)
def test_bad_addresses_stop_the_start(model_folder, decode, cause):
    with pytest.raises(SetupError, match=cause):
        run([RouterSettings(model=str(model_folder), decode=decode)], None, list)


@pytest.mark.parametrize("taken", ["port", "grpc_port"])
async def test_a_port_in_use_stops_the_start(served_model, taken):
    with listen("127.0.0.1", 0) as other:
        ports = {"port": 0, "grpc_port": 0, taken: other.getsockname()[1]}
        settings = RouterSettings(model="", **ports)
        with pytest.raises(SetupError, match="in use"):
            async with serving(settings, {Listing.of(settings): served_model}):
                pass
