"""Runs a mesh of some version of kvrelay, and describes what its callers see."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

import grpc
import tokenizers
from google.protobuf import descriptor_pool, message_factory
from prometheus_client.parser import text_string_to_metric_families

from launcher.processes.ports import reserved_port
from tests.release import probe
from tests.release.probe import HELLO, ONLY_A, WEATHER, json_facts, message_facts, stream_facts
from tests.support.serve import grpc_channel, launch, router

CONFIG = {
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
}
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call | tojson }}</tool_call>{% endfor %}<|end|>"
    "{% endfor %}assistant: "
)

_CHAT = {"messages": HELLO, **ONLY_A, "logprobs": True, "top_logprobs": 1}
_TOOL = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}
_COMPLETION = {"prompt": "Hi", **ONLY_A, "logprobs": 1, "return_token_ids": True}
_MESSAGE = {"model": "tiny", "messages": HELLO, "max_tokens": 300}
_MESSAGE |= {"tools": [{"name": "weather", "input_schema": WEATHER["parameters"], "strict": True}]}
_MESSAGE |= {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
_FORMAT = {"type": "json_schema", "name": "seven", "schema": {"const": 7}}
_RESPONSE = {"input": "Hello", "text": {"format": _FORMAT}}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# A name, then the path and the body. One without a body is a GET.
HTTP_CALLS = {
    "chat": ("/v1/chat/completions", _CHAT),
    "chat stream": ("/v1/chat/completions", _CHAT | _STREAM),
    "tool": ("/v1/chat/completions", {"messages": HELLO, **_TOOL, "parallel_tool_calls": False}),
    "completion": ("/v1/completions", _COMPLETION),
    "completion stream": ("/v1/completions", _COMPLETION | _STREAM),
    "response": ("/v1/responses", _RESPONSE),
    "response stream": ("/v1/responses", _RESPONSE | {"stream": True}),
    "message": ("/v1/messages", _MESSAGE),
    "message stream": ("/v1/messages", _MESSAGE | {"stream": True}),
    "count": ("/v1/messages/count_tokens", {"model": "tiny", "messages": HELLO}),
    "tokenize": ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    "detokenize": ("/detokenize", {"tokens": [64, 65]}),
    "bad value": ("/v1/completions", {"prompt": "Hi", "max_tokens": -1}),
    "unknown model": ("/v1/completions", {"prompt": "Hi", "model": "absent"}),
    **{path: (path, None) for path in ("/v1/models", "/v1/models/tiny", "/health", "/live")},
    **{path: (path, None) for path in ("/version", "/mesh")},
}


def save_model(folder):
    """Writes a model for `--load-format dummy`, with a token for each byte. It needs no network."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: id_ for id_, letter in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    settings = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def kvrelay_of(python):
    return python, "-P", "-m", "launcher"


@contextmanager
def deploy(python, folder):
    """Starts the three roles apart, as Compose does. Their claims go to `folder / "claims"`."""
    model, program = save_model(folder / "model"), kvrelay_of(python)
    flags = ["--load-format=dummy", "--kv-cache-memory-bytes=16M", f"--claims-dir={folder}/claims"]
    flags += [f"--cache-dir={folder}/packed"]
    with ExitStack() as stack:
        addresses, nodes = [], []
        for role, *more in [["prefill"], ["decode", '--speculative-config={"method": "ngram"}']]:
            port = stack.enter_context(reserved_port("127.0.0.1"))
            node = launch(
                role,
                model,
                f"--port={port}",
                *flags,
                *more,
                program=program,
                variables={"KVRELAY_DEVICE": "cpu"},
            )
            nodes.append(stack.enter_context(node))
            addresses.append([f"127.0.0.1:{port}"])
        routing = ["--load-format=dummy", "--disaggregate=always", "--node-metrics"]
        routing += ["--served-model-name=tiny"]
        yield stack.enter_context(
            router(model, *addresses, *routing, program=program, watched=nodes)
        )


def run_probe(python, mesh):
    command = [python, "-P", probe.__file__, mesh.grpc_address]
    return json.loads(subprocess.check_output(command, env=os.environ | {"no_grpc_proxy": "*"}))


def header_facts(name, headers):
    return (f"{name} has the header {key}" for key in headers if key.startswith("x-"))


def http_facts(mesh):
    yield from route_facts(mesh.http.get("/openapi.json").json())
    for name, (path, body) in HTTP_CALLS.items():
        reply = mesh.http.request("POST" if body else "GET", path, json=body)
        yield f"{name} gives {reply.status_code}, {reply.headers['content-type']}"
        yield from header_facts(name, reply.headers)
        if not name.endswith("stream"):
            yield from json_facts(name, reply.json())
            continue
        for line in reply.text.splitlines():
            if line.startswith("data: {"):  # how its text is cut depends on timing
                yield from json_facts(name, json.loads(line[6:]), values=False)
            elif line.startswith(("event:", "data:")):
                yield f"{name} sends {line}"


def route_facts(description):
    """Yields every route, and the fields of its body."""
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield f"{route} is a route"
            for content in operation.get("requestBody", {}).get("content", {}).values():
                schema = content["schema"]
                if "$ref" in schema:
                    schema = description["components"]["schemas"][schema["$ref"].split("/")[-1]]
                yield f"{route} requires {sorted(schema.get('required', ()))}"
                yield from (f"{route} takes {field}" for field in schema.get("properties", ()))


def metric_facts(mesh):
    """Call it after some requests, since a metric with labels shows only once it has a value."""
    for family in text_string_to_metric_families(mesh.http.get("/metrics").text):
        if family.name.startswith(("vllm:", "kvrelay_")) and not family.name.endswith("_created"):
            for sample in family.samples:
                yield f"{sample.name} is of a {family.type}, by {sorted(sample.labels)}"


def wire_facts(mesh, requests):
    """Sends a client's recorded bytes, and describes the replies."""
    with grpc_channel(mesh.grpc_address) as channel:
        for name, request in requests.items():
            path = request["method"]
            method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
            parse = message_factory.GetMessageClass(method.output_type).FromString
            # On the wire, a single reply is a stream of one.
            call = channel.unary_stream(path, None, parse)(bytes.fromhex(request["bytes"]))
            try:
                replies = list(call)
            except grpc.RpcError:
                yield f"{name} fails with {call.code().name}"
                yield from header_facts(name, dict(call.trailing_metadata()))
                continue
            yield from header_facts(name, dict(call.initial_metadata()))
            if method.server_streaming:
                yield from stream_facts(name, replies)
            else:
                yield from message_facts(name, *replies)


def server_facts(mesh, requests):
    """Returns the facts by subject."""
    return {
        "wire": [*wire_facts(mesh, requests)],
        "http": [*http_facts(mesh)],
        "metrics": [*metric_facts(mesh)],
    }


def run_bench(python, mesh, stem):
    """Returns the path of its JSON."""
    load = ["--request-rate=inf", "--num-prompts=3", "--document-tokens=100", "--max-tokens=4"]
    load += ["--seed=1", "--ttft-slo=60", "--gap-slo=60", f"--output={stem}"]
    with launch("bench", mesh.url, *load, program=kvrelay_of(python)) as bench:
        bench.communicate()
    assert bench.returncode == 0
    return stem.with_suffix(".json")
