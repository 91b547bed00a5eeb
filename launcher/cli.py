"""The `kvrelay` command and its subcommands."""

import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

import kvrelay
from kvrelay.internal.errors import SetupError
from kvrelay.internal.net import open_files
from launcher.arguments.client_command import ClientCommand
from launcher.arguments.flags import as_command
from launcher.arguments.server_command import ServerCommand
from launcher.clients import commands
from launcher.doctor.command import run_doctor
from launcher.doctor.settings import DoctorSettings
from launcher.processes import ranks, roles
from launcher.serve import command as serve
from launcher.settings import ServeSettings

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_SERVERS = {
    "serve": as_command(serve.run, leave_out=ServeSettings.decided_by_serve(), config=True),
    "prefill": as_command(roles.run_prefill, config=True),
    "decode": as_command(roles.run_decode, config=True),
    "router": as_command(roles.run_router, config=True),
}
_CLIENTS = {
    "status": as_command(commands.run_status, config=True),
    "chat": as_command(commands.run_chat, config=True),
    "warm": as_command(commands.run_warm, config=True),
    "bench": as_command(commands.run_bench, config=True),
}
_DOCTOR = as_command(run_doctor, leave_out=DoctorSettings.not_offered())
_TAKES_EXTRA = {"allow_extra_args": True}  # so that a command can refuse them in its own words
for _name, _command in _SERVERS.items():
    app.command(_name, cls=ServerCommand)(_command)
for _name, _command in _CLIENTS.items():
    app.command(_name, cls=ClientCommand, context_settings=_TAKES_EXTRA)(_command)
app.command("doctor", context_settings=_TAKES_EXTRA)(_DOCTOR)
app.command("rank", hidden=True)(as_command(ranks.run_rank))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvrelay {kvrelay.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Serves language models with prefill and decode on separate nodes."""


def main() -> None:
    # Until a command has something to shut down, and sets its own handlers, it just ends. An
    # exception would have to wait for the threads of a download.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a character of an answer
        sys.stdout.reconfigure(errors="replace")
    open_files.raise_limit()
    try:
        app(prog_name="kvrelay")
    except SetupError as error:
        logging.getLogger(__name__).error("%s", error)
        sys.exit(1)
