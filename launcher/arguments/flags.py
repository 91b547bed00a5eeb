"""Turns a settings dataclass into a command line, and settings back into arguments."""

import dataclasses
import inspect
import itertools
import os
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar

import typer

from kvrelay.internal.settings import CommonSettings, Flag

S = TypeVar("S")

REPEATED = tuple[str, ...]
CONFIG_VARIABLE = "KVRELAY_CONFIG"

_EXTRA_ARGUMENT = (
    "There is an extra argument. Quote words that belong together. "
    "To give a flag two values, repeat the flag."
)
_CONFIG_OPTION = typer.Option(
    metavar="FILE", envvar=CONFIG_VARIABLE, help="YAML settings. Flags and variables win over them."
)
_CONFIG = inspect.Parameter(
    "config",
    inspect.Parameter.KEYWORD_ONLY,
    annotation=Annotated[str | None, _CONFIG_OPTION],
    default=None,
)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def variable_name(field_name: str) -> str:
    return "KVRELAY_" + field_name.upper()


def environment_without_flags(settings: type[CommonSettings]) -> dict[str, str]:
    """Returns the environment for a child that is given all its settings.

    An inherited variable could undo a default.
    """
    flags = {variable_name(field.name) for field in dataclasses.fields(settings)}
    return {name: value for name, value in os.environ.items() if name not in flags}


def as_command(
    run: Callable[..., None], leave_out: Collection[str] = (), config: bool = False
) -> Callable[..., None]:
    """Wraps `run(settings)` in a function for typer, with a parameter for each of the settings.

    `config` shows `--config` in the help. The command's class reads it. A `run` that serves several
    models takes `configuration` in place of `settings`.
    """
    hints = typing.get_type_hints(run)
    takes_several = "configuration" in hints
    settings_class = (
        typing.get_args(hints["configuration"])[0] if takes_several else hints["settings"]
    )
    fields = [field for field in dataclasses.fields(settings_class) if field.name not in leave_out]

    def command(call: typer.Context, **values: Any) -> None:
        if call.args:  # not quoted, since it may be a second key
            call.fail(_EXTRA_ARGUMENT)
        run(call.obj if takes_several else settings_from(settings_class, values))

    # typer reads a command's flags from its signature, and its help from its docstring.
    first = inspect.signature(command).parameters["call"]
    parameters = [first, *([_CONFIG] if config else []), *map(_parameter, fields)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__doc__ = run.__doc__
    vars(command).update(settings_class=settings_class)  # for ServerCommand
    return command


def settings_from(settings_class: type[S], parsed: Mapping[str, Any]) -> S:
    """Makes settings of the values that typer has parsed."""
    values = {name: value for name, value in parsed.items() if name != _CONFIG.name}
    for field in dataclasses.fields(settings_class):  # type: ignore[arg-type]
        if field.type == REPEATED and field.name in values:
            values[field.name] = tuple(itertools.chain(*values[field.name] or ()))
    return settings_class(**values)


def as_arguments(settings: CommonSettings) -> list[str]:
    """Returns the arguments that give these settings, with `as_variables` and no other variable."""
    arguments = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name == "model" or value == field.default or is_secret(field):
            continue
        if isinstance(value, bool):
            arguments.append(flag_name(field.name if value else f"no_{field.name}"))
        else:
            items = value if field.type == REPEATED else [value]
            arguments += [f"{flag_name(field.name)}={item}" for item in items]
    if settings.model.startswith("-"):  # it would pass for a flag
        return [*arguments, "--", settings.model]
    return [settings.model, *arguments]


def as_variables(settings: CommonSettings) -> dict[str, str]:
    """Returns the variables that carry the secrets, since any user can read a command line.

    They also turn the config file off: it may have changed by the time that a child is restarted.
    """
    return {CONFIG_VARIABLE: ""} | {
        variable_name(field.name): value if isinstance(value, str) else ",".join(value)
        for field in dataclasses.fields(settings)
        if is_secret(field) and (value := getattr(settings, field.name))
    }


def is_secret(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata["flag"].secret)


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    variable = variable_name(field.name)
    kind = inspect.Parameter.KEYWORD_ONLY
    flag: Flag = field.metadata["flag"]
    repeated = field.type == REPEATED
    parser = _parser(flag, repeated) if flag.parse or repeated else None
    if flag.positional:
        name = field.name.upper()
        argument = typer.Argument(metavar=name, envvar=variable, help=flag.help, parser=parser)
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        return inspect.Parameter(
            field.name, kind, annotation=Annotated[str, argument], default=default
        )

    option = typer.Option(
        *([flag.spelling, flag_name(field.name)] if flag.spelling else []),
        envvar=variable,
        help=flag.help,
        min=flag.minimum,
        max=flag.maximum,
        hidden=flag.hidden,
        parser=parser,
    )
    annotation = Annotated[list[str] | None if repeated else field.type, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, kind, annotation=annotation, default=None if repeated else field.default
    )


def _parser(flag: Flag, repeated: bool) -> Callable[[object], Any]:
    parse = flag.parse or str

    def parse_value(value: object) -> Any:
        text = str(value)  # typer passes defaults through here too
        try:
            if flag.paths:
                return [parse(text)]
            if repeated:  # typer splits a variable at spaces only
                # An empty key, from a shell's unset variable say, must not mean no keys.
                items = [item for item in text.split(",") if item]
                return [parse(item) for item in items or ([""] if flag.secret else [])]
            return parse(text)
        except ValueError as error:
            given = "" if flag.secret else f", not {text!r}"
            raise typer.BadParameter(f"{error}{given}.") from error

    return parse_value
