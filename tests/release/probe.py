"""Prints facts about the kvrelay that is installed beside this Python, as JSON.

It also runs under a release's Python. So it stands alone, and of kvrelay it imports only the public
package and the command's entry point.
"""

import asyncio
import importlib
import inspect
import json
import pkgutil
import re
import sys
from unittest import mock

import grpc
import typer.main
from google.protobuf import descriptor_pb2, json_format
from google.protobuf.message import Message

import kvrelay
import kvrelay.v1
from launcher.cli import app

Field = descriptor_pb2.FieldDescriptorProto

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,
}
# The model is random, so each answer is fixed by a bias or a grammar. Token 64 is "a".
ONLY_A = {"logit_bias": {64: 100}, "max_tokens": 3, "temperature": 0}
SAMPLING = {"top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "repetition_penalty": 1.01}
# A program that uses the client: a name, then the method, its argument and its options.
CALLS = {
    "text": ("generate", "Hi", ONLY_A | SAMPLING | {"n": 2, "priority": 1, "cache_salt": "s"}),
    "ids": ("generate", [1, 2, 3], ONLY_A | {"top_logprobs": 1, "echo": True}),
    "stop": ("generate", "Hi", ONLY_A | {"stop": "aa", "include_stop_str_in_output": True}),
    "regex": ("generate_stream", "Hi", {"regex": "one two"}),
    "choice": ("chat", HELLO, {"choice": ["yes"], "model": "tiny"}),
    "schema": ("chat_stream", HELLO, {"json_schema": {"const": 7}}),
    "tool": ("chat", HELLO, {"tools": [WEATHER], "tool_choice": {"name": "weather"}}),
    "tokenize": ("tokenize", HELLO, {}),
    "detokenize": ("detokenize", [64, 65], {}),
    "models": ("models", None, {}),
    "unknown model": ("generate", "Hi", {"model": "absent"}),
    "too long": ("generate_stream", [1], {"max_tokens": 5000}),
}
# Fields whose values a program may depend on. Of the others, only the name and the type count.
FIXED_VALUES = {"text", "content", "finish_reason", "stop_reason", "object", "type", "role", "name"}
FIXED_VALUES |= {"model", "prompt", "count", "ids", "stop", "code", "param", "format_version"}


def json_facts(path, value, *, values=True):
    """Yields a fact for each leaf, such as `reply.usage.prompt_tokens is a number`."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from json_facts(f"{path}.{key}", inner, values=values)
    elif isinstance(value, list):
        for inner in value:
            yield from json_facts(f"{path}[]", inner, values=values)
    elif value is None:
        yield f"{path} exists"
    else:
        kind = {str: "a string", bool: "a boolean"}.get(type(value), "a number")
        yield from (f"{path} exists", f"{path} is {kind}")
        if values and path.rpartition(".")[2].removesuffix("[]") in FIXED_VALUES:
            yield f"{path} = {json.dumps(value)}"


def message_facts(name, message):
    return json_facts(name, json_format.MessageToDict(message, preserving_proto_field_name=True))


def stream_facts(name, messages):
    """Where a stream is cut depends on timing, so only its joined text is a fact."""
    yield f"{name} streams {json.dumps(''.join(message.text for message in messages))}"
    yield f"{name} ends with reason {messages[-1].finish_reason}"


def signature_facts(path, function):
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    yield f"{path} requires ({', '.join(required)})"
    yield f"{path} is {'async' if inspect.iscoroutinefunction(function) else 'plain'}"
    for place, parameter in enumerate(parameters):
        how = parameter.kind.description
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            how = f"argument {place}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{path} takes {parameter.name}{default} as {how}"


def python_facts():
    for name in kvrelay.__all__:
        exported = getattr(kvrelay, name)
        yield f"kvrelay exports {name}"
        if not inspect.isclass(exported):
            continue
        yield from (f"{name} may have {key}" for key in getattr(exported, "__optional_keys__", ()))
        for member, function in inspect.getmembers(exported, inspect.isfunction):
            if not member.startswith("_") or member.endswith("__"):
                yield from signature_facts(f"{name}.{member}", function)


def command_facts():
    root = typer.main.get_command(app)
    shown = {name: command for name, command in root.commands.items() if not command.hidden}
    for name, command in {"kvrelay": root, **shown}.items():
        yield f"{name} requires {[each.name for each in command.params if each.required]}"
        for parameter in command.params:
            if getattr(parameter, "hidden", False):  # for `serve`'s own use
                continue
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                yield from flag_facts(f"{name} {spelling}", parameter, command)


def flag_facts(flag, parameter, command):
    yield f"{flag} {'is a switch' if getattr(parameter, 'is_flag', False) else 'takes a value'}"
    yield f"{flag} defaults to {parameter.default}"
    if parameter.envvar:
        yield f"{flag} reads {parameter.envvar}"
    if parameter.multiple:
        yield f"{flag} repeats"
    usage, _ = parameter.get_help_record(typer.Context(command)) or ("", "")
    for choices in re.findall(r"[<\[](\S+\|\S+)[>\]]", usage):
        yield from (f"{flag} accepts {choice}" for choice in choices.split("|"))


def proto_facts():
    for found in pkgutil.iter_modules(kvrelay.v1.__path__):
        module = importlib.import_module(f"kvrelay.v1.{found.name}")
        yield f"{module.__name__} can be imported"
        if not found.name.endswith("_pb2"):
            continue
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        scope = f"{file.name}: {file.package}"
        yield from type_facts(scope, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                takes = "stream " * method.client_streaming + method.input_type
                gives = "stream " * method.server_streaming + method.output_type
                yield f"{scope}.{service.name}.{method.name}({takes}) returns {gives}"


def type_facts(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        path = f"{scope}.{message.name}"
        yield f"{path} is a message"
        for field in message.field:
            kind = field.type_name or Field.Type.Name(field.type)
            label = "repeated " * (field.label == Field.LABEL_REPEATED)
            if field.HasField("oneof_index"):  # `optional` is a oneof of one field
                label = f"oneof {message.oneof_decl[field.oneof_index].name} "
            yield f"{path}.{field.name} = {field.number}, {label}{kind}"
        yield from type_facts(path, message.nested_type, message.enum_type)


async def call_facts(client, name):
    """Makes one of CALLS with either client."""
    method, argument, options = CALLS[name]
    try:
        result = getattr(client, method)(*([] if argument is None else [argument]), **options)
        if inspect.isawaitable(result):
            result = await result
        if method.endswith("_stream"):
            pieces = [each async for each in result] if inspect.isasyncgen(result) else [*result]
            return stream_facts(name, pieces)
    except kvrelay.KvrelayError as error:
        return [
            f"{name} fails with {error.code.name}",
            *(f"{name} fails with its {key} set" for key, value in vars(error).items() if value),
        ]
    if isinstance(result, Message):
        return message_facts(name, result)
    if method == "models":
        return [fact for model in result for fact in message_facts(name, model)]
    return [f"{name} returns {result!r}"]


async def client_facts(address):
    facts = []
    with kvrelay.Client(address) as blocking:
        async with kvrelay.AsyncClient(address) as asynchronous:
            for client in (blocking, asynchronous):
                for name in CALLS:
                    found = await call_facts(client, name)
                    facts += [f"{type(client).__name__}: {fact}" for fact in found]
    return facts


class Tap(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    """Keeps the last request that has passed."""

    def intercept_unary_unary(self, continuation, details, request):
        self.request = {"method": details.method, "bytes": request.SerializeToString().hex()}
        return continuation(details, request)

    intercept_unary_stream = intercept_unary_unary


async def sent_requests(address):
    """Returns what the client puts on the wire for each of CALLS."""
    tap, sent = Tap(), {}
    channel = grpc.intercept_channel(grpc.insecure_channel(address), tap)
    with mock.patch("grpc.insecure_channel", return_value=channel), kvrelay.Client() as client:
        for name in CALLS:
            await call_facts(client, name)
            sent[name] = tap.request
    return sent


def describe(grpc_address):
    """Returns the facts by subject. The clients call the router at that address."""
    return {
        "python": [*python_facts()],
        "commands": [*command_facts()],
        "protos": [*proto_facts()],
        "client": asyncio.run(client_facts(grpc_address)),
    }


if __name__ == "__main__":
    address = sys.argv[1]
    report = {"facts": describe(address), "requests": asyncio.run(sent_requests(address))}
    json.dump(report | {"version": kvrelay.__version__}, sys.stdout)
