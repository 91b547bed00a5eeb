"""The command line of `serve` and the three roles, which also takes `--config` and vLLM's flags.

Both are reduced to the command's own flags. typer does the rest: the file becomes its defaults,
so the command line wins over variables, and those win over the file.
"""

import dataclasses
import logging
import os
from typing import Any

from typer.core import TyperCommand

from kvrelay.internal.settings import CommonSettings
from launcher.arguments import command_line, config_file
from launcher.arguments.checker import SettingChecker
from launcher.arguments.flag_names import FlagNames
from launcher.arguments.flags import CONFIG_VARIABLE, variable_name
from launcher.arguments.raw_setting import BadSetting, RawSetting, by_name
from launcher.logs import log_as
from launcher.settings import ServeSettings

log = logging.getLogger(__name__)

_NAMES = FlagNames(dataclasses.fields(ServeSettings))


class ServerCommand(TyperCommand):
    """A command that runs a server. Its contexts are typed Any: typer keeps their class private."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = args[: args.index("--")] if "--" in args else args
        if any(word.partition("=")[0] in ("-h", "--help") for word in flags):
            return super().parse_args(ctx, ["--help"])
        try:
            return self._parse_settings(ctx, args)
        except BadSetting as error:
            raise ctx.fail(str(error)) from None
        except RecursionError:  # from reading or writing JSON
            raise ctx.fail("A value is nested too deeply.") from None

    def _parse_settings(self, ctx: Any, args: list[str]) -> list[str]:
        typed, defaults = _gather(args)
        checker = SettingChecker(ctx, _NAMES, defaults | typed)
        accepted = checker.accept_all(defaults)
        ctx.default_map = {name: value for name, value in accepted.items() if value is not None}
        accepted = checker.accept_all(typed)
        if checker.errors:
            ctx.fail("\n".join(checker.errors))
        rest = super().parse_args(ctx, _as_arguments(accepted))
        ctx.params |= {name: None for name, value in accepted.items() if value is None}
        ctx.meta[__name__] = checker.warnings
        return rest

    def invoke(self, ctx: Any) -> Any:
        if warnings := ctx.meta[__name__]:
            log_as(ctx.info_name, CommonSettings(model="", log_format=ctx.params["log_format"]))
        for warning in warnings:
            log.warning("%s", warning)
        return super().invoke(ctx)


def _gather(arguments: list[str]) -> tuple[dict[str, RawSetting], dict[str, RawSetting]]:
    """Returns the command line's settings, and those left to the file and to VLLM_API_KEY."""
    line = command_line.split(arguments, _NAMES)
    paths = line.values_of("config") or [*filter(None, [os.environ.get(CONFIG_VARIABLE)])]
    if len(paths) > 1:
        raise BadSetting("--config takes one file.")
    defaults = by_name(config_file.read(paths[0], _NAMES) if paths else [])
    if key := os.environ.get("VLLM_API_KEY"):
        defaults["api-key"] = RawSetting("api-key", (key,), "VLLM_API_KEY", "In the environment: ")
    if os.environ.get(variable_name("api_key"), "").isspace():  # typer would find no keys in it
        raise BadSetting(f"{variable_name('api_key')} is blank.")
    if line.runs and not line.values_of("model"):
        _find_model(line, in_file="model" in defaults)
    typed = by_name(line.settings, _NAMES.repeating)
    typed.pop("config", None)
    return typed, {name: setting for name, setting in defaults.items() if name not in typed}


def _find_model(line: command_line.CommandLine, in_file: bool) -> None:
    """Takes MODEL from the end of a flag's several values, or raises if that is ambiguous.

    In `--api-key a b`, b may be MODEL. A wrong guess could make a model's name a valid key.
    """
    runs = [line.settings[index] for index in line.runs]
    in_variable = os.environ.get(variable_name("model"))
    lists = {name for name in _NAMES.repeating if not _NAMES.is_secret(name)}
    if not (in_file or in_variable) and len(runs) == 1:
        line.take_model_from_run()
    elif in_variable or not in_file or any(run.name not in lists for run in runs):
        raise runs[-1].error(
            "has several values, and the last may be MODEL. Put MODEL first, or repeat the flag."
        )


def _as_arguments(values: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None and name != "model":
            items = value if isinstance(value, list) else [value]
            arguments += [f"--{flag}={item}" for item in items]
    return arguments + (["--", values["model"]] if "model" in values else [])
