"""Three processes started as Compose starts them: their metrics, traces, logs and claims."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import choose_pool
from launcher.placement.topology import read_topology
from launcher.processes.ports import reserved_port
from tests.mesh.tiny import TOKEN_BYTES
from tests.support.metrics import Scrape
from tests.support.paths import ROOT
from tests.support.serve import START_SECONDS, launch
from tests.support.waiting import wait_for

COMPOSE = ROOT / "compose"
ROLES = ("router", "prefill", "decode")
TRACE_ID, CLIENT_SPAN = "ab" * 16, "cd" * 8
PROMPT = list(range(100))
POOL = CpuList(sorted(choose_pool(read_topology(), None, "decode", [])))  # one NUMA node


class Collector:
    def __init__(self):
        self.spans = []  # with the name of their service

    def Export(self, request, context):
        for batch in request.resource_spans:
            [service] = [a.value for a in batch.resource.attributes if a.key == "service.name"]
            self.spans += [(service.string_value, s) for g in batch.scope_spans for s in g.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None)


class Deployment:
    def __init__(self, model, folder, stack):
        self._model, self._folder, self._stack = model, folder, stack
        self.collector = stack.enter_context(collecting())
        self.http_ports, self.processes = {}, {}
        self._http = stack.enter_context(httpx.Client(trust_env=False, verify=False, timeout=60))

    def start(self, role, *flags):
        self.http_ports[role] = port = self.port()
        variables = {
            "KVRELAY_PORT" if role == "router" else "KVRELAY_METRICS_PORT": str(port),
            "KVRELAY_CLAIMS_DIR": str(self._folder / "claims"),
            "KVRELAY_LOG_FORMAT": "json",
            "KVRELAY_OTLP_TRACES_ENDPOINT": self.collector.url,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        started = launch(role, self._model, *flags, variables=variables, log=self._folder / role)
        self.processes[role] = self._stack.enter_context(started)

    def port(self):
        return self._stack.enter_context(reserved_port("127.0.0.1"))

    def call(self, role, path, method="GET", **options):
        url = f"http://127.0.0.1:{self.http_ports[role]}{path}"
        return self._http.request(method, url, **options)

    def metrics(self, role):
        return Scrape(self.call(role, "/metrics").text)

    def ready_nodes(self):
        try:
            nodes = self.call("router", "/mesh").json()["nodes"]
        except httpx.TransportError:  # the router is not listening yet
            return {}
        return {node["role"]: node for node in nodes if node["state"] == "ready"}

    def log(self, role):
        return [json.loads(line) for line in (self._folder / role).read_text().splitlines()]


@pytest.fixture(scope="module")
def mesh(quick_model, tmp_path_factory):
    """It has answered one request, whose reply is `mesh.reply`."""
    with ExitStack() as stack:
        mesh = Deployment(quick_model, tmp_path_factory.mktemp("deployment"), stack)
        ports = {role: mesh.port() for role in ("prefill", "decode")}
        for role, port in ports.items():
            sizes = "--dtype=float32", "--kv-cache-memory-bytes=16M", f"--cpus={POOL}"
            mesh.start(role, f"--port={port}", *sizes)
        nodes = [f"--{role}=127.0.0.1:{port}" for role, port in ports.items()]
        mesh.start("router", "--grpc-port=0", "--disaggregate=always", "--ttft-slo=600", *nodes)
        wait_for(lambda: len(mesh.ready_nodes()) == 2, START_SECONDS)
        body = {"prompt": PROMPT, "max_tokens": 4, "ignore_eos": True}
        headers = {"traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN}-01"}
        mesh.reply = mesh.call("router", "/v1/completions", "POST", json=body, headers=headers)
        mesh.reply.raise_for_status()
        yield mesh


def test_one_trace_runs_from_the_client_through_all_three(mesh):
    wait_for(lambda: len(mesh.collector.spans) >= 5)
    assert {span.trace_id.hex() for _, span in mesh.collector.spans} == {TRACE_ID}
    children = {
        span.parent_span_id.hex(): (service, span) for service, span in mesh.collector.spans
    }
    chain, parent = [], CLIENT_SPAN
    while parent in children:
        service, span = children[parent]
        chain.append(f"{service} {span.name}")
        parent = span.span_id.hex()
    assert chain == [
        "kvrelay-router request",
        "kvrelay-router attempt",
        "kvrelay-decode decode",
        "kvrelay-decode transfer",
        "kvrelay-prefill prefill",
    ]


def test_every_log_line_is_json_and_the_request_has_one(mesh):
    for role in ROLES:
        assert {entry["process"].partition(":")[0] for entry in mesh.log(role)} == {role}
    [entry] = wait_for(lambda: [each for each in mesh.log("router") if "request_id" in each])
    assert entry["request_id"] == mesh.reply.headers["x-request-id"]
    assert (entry["status"], entry["output_tokens"], entry["trace_id"]) == (200, 4, TRACE_ID)


def test_nodes_count_the_same_kv_and_leave_vllms_names_to_the_router(mesh):
    def kv_bytes(role):
        return mesh.metrics(role).sum("kvrelay_kv_bytes_total", role=role)

    wait_for(lambda: kv_bytes("prefill") == kv_bytes("decode") == 99 * TOKEN_BYTES)
    with_vllms = [r for r in ROLES if any(n.startswith("vllm:") for n in mesh.metrics(r).names)]
    assert with_vllms == ["router"]
    assert mesh.metrics("router").by("route", "kvrelay_routes_total") == {"remote": 1}


def test_a_node_and_its_router_give_it_the_same_address(mesh):
    [own] = mesh.metrics("decode").by("address", "kvrelay_kv_tokens_capacity")
    assert mesh.metrics("router").sum("kvrelay_node_info", role="decode", address=own) == 1


def test_every_metric_that_a_dashboard_alert_or_autoscaler_names_exists(mesh):
    files = ["monitoring/dashboard.json", "monitoring/alerts.yaml"]
    files.append("kubernetes/autoscaling/autoscalers.yaml")
    text = "".join((COMPOSE / name).read_text() for name in files)
    named = set(re.findall(r"(?:vllm:|kvrelay_)\w+", text))
    assert len(named) > 20
    assert named <= mesh.metrics("router").names | mesh.metrics("decode").names


def test_nodes_divide_the_cores_and_one_takes_over_when_the_other_goes(mesh):
    def healthy(role):
        variables = {"KVRELAY_METRICS_PORT": str(mesh.http_ports[role])}
        command = [sys.executable, COMPOSE / "health.py", "node"]
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    def pins():
        return {role: node["cpus"] for role, node in mesh.ready_nodes().items()}

    if len(POOL) < 2:
        pytest.skip("It needs two cores.")
    wait_for(lambda: str(POOL) not in pins().values())
    assert len(set(pins().values())) == 2
    assert healthy("prefill")
    mesh.processes["prefill"].kill()
    wait_for(lambda: pins() == {"decode": str(POOL)})
    assert not healthy("prefill")
    mesh.call("router", "/v1/completions", "POST", json={"prompt": PROMPT}).raise_for_status()
