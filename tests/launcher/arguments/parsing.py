"""Runs a command line up to the point where it has its settings."""

import logging
import os
import typing
from unittest import mock

import typer
from typer.testing import CliRunner

from launcher.arguments.flags import as_command
from launcher.arguments.server_command import ServerCommand


def invoke(settings_class, *arguments, command_class=ServerCommand, **variables):
    """The settings, or None if they were refused, and what was printed."""
    received = [None]

    def run(settings: settings_class):
        received.append(settings)

    def run_several(configuration: settings_class):
        received.append(configuration)

    command = run_several if typing.get_origin(settings_class) else run  # Configuration[...]
    app = typer.Typer(rich_markup_mode=None, add_completion=False)
    app.command(cls=command_class)(as_command(command, config=True))
    unset = dict.fromkeys(name for name in os.environ if name.startswith(("KVRELAY_", "VLLM_")))
    with mock.patch.object(logging.root, "handlers", []):  # a warning sets up its own
        result = CliRunner().invoke(app, arguments, env=unset | variables, catch_exceptions=False)
    assert result.exit_code == (0 if received[-1] else 2), result.output
    return received[-1], result.output


def parse(settings_class, *arguments, **variables):
    settings, output = invoke(settings_class, *arguments, **variables)
    assert settings and not output, output
    return settings


def refusal(settings_class, *arguments, **variables):
    settings, output = invoke(settings_class, *arguments, **variables)
    assert settings is None
    return output
