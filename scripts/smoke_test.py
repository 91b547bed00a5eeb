"""Serves a chat and a grammar with the kvrelay installed beside this Python."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib import request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KVRELAY = Path(sys.executable).with_name("kvrelay")
TIMEOUT_SECONDS = 300


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    without_proxy = request.build_opener(request.ProxyHandler({}))
    headers = {"content-type": "application/json"}
    with without_proxy.open(request.Request(url, data, headers)) as reply:
        return json.load(reply)


def ask(url: str, question: str, **fields: Any) -> str:
    messages = [{"role": "user", "content": question}]
    body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 32, **fields}
    answer: str = call(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]
    print(f"{question} {answer}")
    return answer


def check_chat(url: str) -> None:
    if "Paris" not in ask(url, "What is the capital of France?"):
        sys.exit("The answer is wrong.")


def check_grammar(url: str) -> None:
    """Without the schema, the model would give neither JSON nor one of these cities."""
    cities = ["Tromsø", "Lima"]
    schema = {
        "type": "object",
        "properties": {"city": {"enum": cities}},
        "required": ["city"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    answer = ask(url, "Name a city.", response_format=response_format)
    if json.loads(answer) not in [{"city": city} for city in cities]:
        sys.exit("The answer does not follow its schema.")


def check_kernels(url: str) -> None:
    kernels = [node["kernels"] for node in call(f"{url}/mesh")["nodes"]]
    print(f"Kernels: {kernels}")
    if not kernels or not all(kernels) or "reference" in kernels:
        sys.exit("A node is not on the native kernels.")


def check_other_libraries(url: str) -> None:
    """Uses what a request does not: the API's description, the help, and a client command."""
    call(f"{url}/openapi.json")
    subprocess.run([KVRELAY, "serve", "--help"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([KVRELAY, "status", url], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"No answer in {TIMEOUT_SECONDS} s."))
    signal.alarm(TIMEOUT_SECONDS)
    command = [str(KVRELAY), "serve", MODEL]
    command += ["--port=0", "--grpc-port=0", "--disaggregate=always"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            urls = (url for line in server.stdout for url in re.findall(r"http://\S+", line))
            url = next(urls, None) or sys.exit("kvrelay serve ended before it was ready.")
            for check in (check_chat, check_grammar, check_kernels, check_other_libraries):
                check(url)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
