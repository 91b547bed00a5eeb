"""A command line and its config file are refused with a usage error, or reach a child unchanged.

No message quotes the API key. An input is the words with a line break between them, then a form
feed and the config file, if there is one.
"""

import dataclasses
import hashlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import typer

from launcher.arguments import config_file, server_command
from launcher.arguments.flags import as_arguments, as_command, as_variables, flag_name
from launcher.arguments.vllm_flags import RENAMED, VERDICTS
from launcher.settings import ServeSettings

_FOLDER = tempfile.TemporaryDirectory()
_FILE = Path(_FOLDER.name, "config.yaml")
_read_config = config_file.read

SEEDS = [
    b"m\n--port\n8000\n--max_model_len=32k\n-tp\n2\n--dtype\nhalf\n-O3",
    b"--model\nm\n--no-enable-prefix-caching\n--trust-remote-code\n-q\nNone",
    b"--api-key\na\nb\n--cpus\n0-3,8\n--drain-timeout\n500ms\n--\nm",
    b'm\n--hf-overrides\n{"a": [1]}\n--hf-overrides.a+\n2,x\n--hf-overrides.b.c=True',
    b'm\n--speculative-config\n{"method": "ngram", "num_speculative_tokens": 3}',
    b'm\n--default-chat-template-kwargs\n{"a": false}\n--override-generation-config.top_p=0.5',
    b"m\n--prefill\n[::1]:7100\n--allowed-origins\nhttp://a.example\n--served-model-name\na\nb",
    b"m\n--otlp-traces-endpoint\nlocalhost:4317\n--kv-cache-memory\n4GiB\n--ttft-slo\n2s",
    b"m\n--hf-overrides.a\n" + b"[" * 2000,
    b"\fversion: 1\nmodel: m\nport: 8000\nserved-model-name: [a, b]\nrevision:\n",
    b"m\fhf-overrides:\n  a: &x {b: [1e6, null, yes]}\n  c: *x\nno-enable-prefix-caching: on\n",
    b"m\fhf-overrides:\n  ? [a]\n  : b\n",
    b'm\frevision: "a\\0b"\n',
    b"--model=-x",
    b"--model=-h",
    b"--model= ",
    b"m\fa: [&0 [x]"
    + b"".join(b", &%d [%s]" % (n + 1, b"*%d, " % n * 9) for n in range(12))
    + b"]",
]
WORDS = [
    *(f"\n{flag_name(field.name)}\n" for field in dataclasses.fields(ServeSettings)),
    *(f"\n--{name}\n" for name in [*RENAMED, *list(VERDICTS)[::8]]),
    *("--no-", "\n--\n", "\u2014", "auto", "nan", "inf", "-1", "1e999", "9999999999", "null", "²"),
    *(": ", "\n  ", "- ", "? ", "&a ", "*a", "<<: ", "!!set ", "!!binary ", "---\n", r"\ud800"),
]


def _run(settings: ServeSettings):
    _received.append(settings)


_received = []
_app = typer.Typer(rich_markup_mode=None, add_completion=False)
_app.command(cls=server_command.ServerCommand)(as_command(_run, config=True))
_COMMAND = typer.main.get_command(_app)


def _parse(words, variables):
    """Returns the settings, or None if they are refused, and the messages."""
    with (
        mock.patch.object(os, "environ", variables),
        # Whatever path the words give, only the input's own file is opened.
        mock.patch.object(config_file, "read", lambda _, names: _read_config(str(_FILE), names)),
    ):
        try:
            context = _COMMAND.make_context("serve", words)
            context.invoke(_COMMAND.callback, **context.params)
        except typer.TyperException as error:
            assert error.exit_code == 2
            return None, error.format_message()
    return _received.pop(), "\n".join(context.meta[server_command.__name__])


def check(data):
    line, has_file, config = data.partition(b"\f")
    words = os.fsdecode(line.replace(b"\0", b"")).split("\n")  # as Python reads its arguments
    if any(word.partition("=")[0] in ("-h", "--help") for word in words):
        return
    key = hashlib.sha256(data).hexdigest()  # so that the input cannot hold it
    _FILE.write_bytes(config + f"\napi-key: {key}\n".encode() * config.endswith(b"\n"))
    words = [f"--api-key={key}", *(["--config=file"] if has_file else []), *words]

    settings, messages = _parse(words, {})
    assert key not in messages + repr(settings)
    if settings is None:
        assert messages
        return
    arguments = as_arguments(settings)
    variables = as_variables(settings)
    assert not any(key in argument for argument in arguments)
    assert not any(b"\0" in os.fsencode(text) for text in [*arguments, *variables.values()])
    assert _parse(arguments, variables) == (settings, "")
