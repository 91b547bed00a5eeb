"""The command line of `serve` and the three roles, which also takes `--config` and vLLM's flags.

Both are reduced to the command's own flags. typer does the rest: the file becomes its defaults,
so the command line wins over variables, and those win over the file. That is done once for each
role of each model.
"""

import dataclasses
import logging
import os
from functools import partial
from typing import Any

import typer
from typer.core import TyperCommand

from kvrelay.internal.errors import SetupError
from kvrelay.internal.settings import CommonSettings
from launcher.arguments import command_line, config_file, scopes
from launcher.arguments.checker import SettingChecker
from launcher.arguments.configuration import Configuration
from launcher.arguments.flag_names import FlagNames
from launcher.arguments.flags import CONFIG_VARIABLE, settings_from, variable_name
from launcher.arguments.raw_setting import BadSetting, RawSetting, by_name
from launcher.arguments.scopes import ROLES
from launcher.logs import log_as
from launcher.settings import ServeSettings

log = logging.getLogger(__name__)

NAMES = FlagNames(dataclasses.fields(ServeSettings))
_ONE_MODEL = "A node runs one model, and the file lists several. Give one of them as MODEL."
_NO_MODEL = "The file names no model. It needs `model:`, or an entry under `models:`."


class ServerCommand(TyperCommand):
    """A command that runs a server. Its contexts are typed Any: typer keeps their class private."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = args[: args.index("--")] if "--" in args else args
        if any(word.partition("=")[0] in ("-h", "--help") for word in flags):
            return super().parse_args(ctx, ["--help"])
        try:
            ctx.obj, ctx.params = self._read(ctx, args)
        except BadSetting as error:
            raise ctx.fail(str(error)) from None
        ctx.meta[__name__] = ctx.obj.warnings
        return []

    def invoke(self, ctx: Any) -> Any:
        if warnings := ctx.meta[__name__]:
            log_as(ctx.info_name, CommonSettings(model="", log_format=ctx.params["log_format"]))
        for warning in warnings:
            log.warning("%s", warning)
        return super().invoke(ctx)

    def _read_again(self, ctx: Any, args: list[str]) -> Configuration[Any]:
        try:
            configuration, _ = self._read(ctx, args)
        except BadSetting as error:
            raise SetupError(str(error).replace("\n", " ")) from None
        except typer.BadParameter as error:
            lacks_model = error.param is not None and error.param.name == "model"
            raise SetupError(_NO_MODEL if lacks_model else error.format_message()) from None
        for warning in configuration.warnings:
            log.warning("%s", warning)
        return configuration

    def _read(self, ctx: Any, args: list[str]) -> tuple[Configuration[Any], dict[str, Any]]:
        """Returns the configuration, and typer's values for its first model."""
        settings_class = vars(self.callback)["settings_class"]
        roles = [role for role, kind in ROLES.items() if issubclass(settings_class, kind)]
        warnings: dict[str, None] = {}

        def parse(model: RawSetting | None, entry: int | None, role: str) -> dict[str, Any]:
            own = typed | ({"model": model} if model else {})
            defaults = scopes.settings_for(in_file, entry, role) | _vllm_key()
            return self._parse(ctx, own, defaults, warnings)

        try:
            typed, given, in_file = _gather(args)
            chosen = scopes.choose_models(in_file, given)
            if len(chosen) > 1 and "router" not in roles:
                raise BadSetting(_ONE_MODEL if len(given) < 2 else command_line.EXTRA_ARGUMENT)
            parsed = [{role: parse(*each, role) for role in roles} for each in chosen]
            shared = parse(chosen[0][0], None, roles[0])
        except RecursionError:  # from reading or writing JSON
            raise BadSetting("A value is nested too deeply.") from None
        configuration = Configuration(
            settings_from(settings_class, shared),
            [
                {role: settings_from(settings_class, each[role]) for role in roles}
                for each in parsed
            ],
            list(warnings),
            partial(self._read_again, ctx, args),
        )
        return configuration, parsed[0][roles[0]]

    def _parse(
        self,
        ctx: Any,
        typed: dict[str, RawSetting],
        defaults: dict[str, RawSetting],
        warnings: dict[str, None],
    ) -> dict[str, Any]:
        """Returns typer's values, and adds to `warnings`."""
        own = self.context_class(self, ctx.parent, ctx.info_name)
        defaults = {name: setting for name, setting in defaults.items() if name not in typed}
        checker = SettingChecker(own, NAMES, defaults | typed)
        accepted = checker.accept_all(defaults)
        own.default_map = {name: value for name, value in accepted.items() if value is not None}
        accepted = checker.accept_all(typed)
        if checker.errors:
            raise BadSetting("\n".join(checker.errors))
        warnings |= dict.fromkeys(checker.warnings)
        super().parse_args(own, _as_arguments(accepted))
        return own.params | {name: None for name, value in accepted.items() if value is None}


def _gather(arguments: list[str]) -> tuple[dict[str, RawSetting], list[str], list[RawSetting]]:
    """Returns the command line's flags, the MODELs that it or the variable gives, and the file."""
    line = command_line.split(arguments, NAMES)
    paths = line.values_of("config") or [*filter(None, [os.environ.get(CONFIG_VARIABLE)])]
    if len(paths) > 1:
        raise BadSetting("--config takes one file.")
    in_file = config_file.read(paths[0], NAMES) if paths else []
    if os.environ.get(variable_name("api_key"), "").isspace():  # typer would find no keys in it
        raise BadSetting(f"{variable_name('api_key')} is blank.")
    if line.runs and not line.values_of("model"):
        _find_model(line, in_file=any(setting.name == "model" for setting in in_file))
    typed = by_name(line.settings, NAMES.repeating)
    typed.pop("config", None)
    given = line.values_of("model") or [*filter(None, [os.environ.get(variable_name("model"))])]
    return typed, list(dict.fromkeys(given)), in_file


def _vllm_key() -> dict[str, RawSetting]:
    key = os.environ.get("VLLM_API_KEY", "")
    setting = RawSetting("api-key", (key,), "VLLM_API_KEY", "In the environment: ")
    return {setting.name: setting} if key else {}


def _find_model(line: command_line.CommandLine, in_file: bool) -> None:
    """Takes MODEL from the end of a flag's several values, or raises if that is ambiguous.

    In `--api-key a b`, b may be MODEL. A wrong guess could make a model's name a valid key.
    """
    runs = [line.settings[index] for index in line.runs]
    in_variable = os.environ.get(variable_name("model"))
    lists = {name for name in NAMES.repeating if not NAMES.is_secret(name)}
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
