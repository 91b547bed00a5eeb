"""A mesh of real processes, and a client for it."""

import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import grpc
import httpx

from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list
    prefill: str
    cached: int


@dataclass
class Mesh:
    url: str
    stub: InferenceStub

    def start(self, prompt, **options):
        """Unless it is given a cache_salt, it finds nothing cached."""
        usual = {"temperature": 0, "ignore_eos": True, "top_logprobs": 5}
        options = usual | {"cache_salt": uuid.uuid4().hex} | options
        return self.stub.Generate(GenerateRequest(tokens={"ids": prompt}, options=options))

    def generate(self, prompt, **options):
        call = self.start(prompt, **options)
        messages = list(call)
        return Answer(
            [token for message in messages for token in message.token_ids],
            [entry for message in messages for entry in message.logprobs],
            dict(call.initial_metadata())["x-kvrelay-prefill"],
            messages[-1].usage.cached_tokens,
        )

    def generate_together(self, prompts, **options):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.generate(prompt, **options), prompts))

    def nodes(self):
        return httpx.get(f"{self.url}/mesh", trust_env=False).json()["nodes"]

    def wait_until(self, condition):
        """Returns the nodes by role, once `condition` holds of them."""
        deadline = time.monotonic() + 60
        while not condition(nodes := {node["role"]: node for node in self.nodes()}):
            assert time.monotonic() < deadline, nodes
            time.sleep(0.02)
        return nodes

    def settled(self):
        """The nodes by role, once they have let go of everything."""
        time.sleep(0.7)  # a status comes at least this often

        def idle(nodes):
            return not any(
                n["running"] or n["waiting"] or n["kv_tokens_held"] for n in nodes.values()
            )

        return self.wait_until(idle)


@contextmanager
def serve(model, *flags):
    command = [
        sys.executable,
        "-m",
        "launcher",
        "serve",
        model,
        "--port=0",
        "--grpc-port=0",
        *flags,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            banner = next(line for line in process.stdout if line.startswith("Serving"))
            url, port = re.search(r"(http://\S+) \(gRPC on port (\d+)", banner).groups()
            options = [("grpc.enable_http_proxy", 0)]
            with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
                yield Mesh(url, InferenceStub(channel))
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()  # or leaving the block would wait for ever
        assert process.returncode == 0
