"""Serves one request with the kvrelay installed beside this Python, and checks its kernels."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib import request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT_SECONDS = 300


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    without_proxy = request.build_opener(request.ProxyHandler({}))
    headers = {"content-type": "application/json"}
    with without_proxy.open(request.Request(url, data, headers)) as reply:
        return json.load(reply)


def check(url: str) -> None:
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"model": MODEL, "messages": [question], "temperature": 0, "max_tokens": 16}
    answer = call(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]
    kernels = {node["address"]: node["kernels"] for node in call(f"{url}/mesh")["nodes"]}
    print(f"Answer: {answer}\nKernels: {kernels}")
    if "Paris" not in answer:
        sys.exit("The answer is wrong.")
    if not kernels or not all(kernels.values()) or "reference" in kernels.values():
        sys.exit("A node is not on the native kernels.")


def main() -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"No answer in {TIMEOUT_SECONDS} s."))
    signal.alarm(TIMEOUT_SECONDS)
    command = [str(Path(sys.executable).with_name("kvrelay")), "serve", MODEL]
    command += ["--port=0", "--grpc-port=0", "--disaggregate=always"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            urls = (url for line in server.stdout for url in re.findall(r"http://\S+", line))
            check(next(urls, None) or sys.exit("kvrelay serve ended before it was ready."))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
