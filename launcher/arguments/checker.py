"""Decides whether each setting is honoured, ignored with a warning, or refused."""

import json
import os
import re
from typing import Any

import typer

from launcher.arguments.flag_names import FlagNames
from launcher.arguments.flags import variable_name
from launcher.arguments.raw_setting import BadSetting, RawSetting, json_or_text
from launcher.arguments.vllm_flags import VALUES, VERDICTS, Verdict


class SettingChecker:
    """Collects every complaint, so that a pasted command is mended in one go."""

    def __init__(self, context: Any, names: FlagNames, settings: dict[str, RawSetting]) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._context = context
        self._names = names
        self._parameters = {each.name: each for each in context.command.params}
        self._settings = settings

    def accept_all(self, settings: dict[str, RawSetting]) -> dict[str, Any]:
        """Returns the values for typer, by field. None asks for a default that is None.

        It adds to `errors` and `warnings` for the settings that it does not accept.
        """
        accepted: dict[str, Any] = {}
        for setting in settings.values():
            try:
                accepted |= self._accept(setting)
            except BadSetting as error:
                self.errors.append(str(error))
        return accepted

    def _accept(self, setting: RawSetting) -> dict[str, Any]:
        field = self._names.own.get(setting.name)
        hidden_in_file = field and field.metadata["flag"].hidden and setting.location
        if hidden_in_file or not self._names.knows(setting.name):
            raise self._names.unknown_error(setting)
        if setting.location and not setting.values and not self._names.is_secret(setting.name):
            return {}  # `revision:` with nothing after it
        if not field:
            self._check_vllm_flag(setting)
        elif field.name in self._parameters:
            return self._accept_own(setting, field.name)
        elif not setting.location:  # but one file may serve all roles
            command = self._context.info_name
            raise setting.error(f"is a flag of another command, not of `kvrelay {command}`.")
        elif setting.role:
            self.warnings.append(
                f"{setting.location}{setting.spelling} is ignored: "
                f"`kvrelay {self._context.info_name}` decides it."
            )
        return {}

    def _accept_own(self, setting: RawSetting, field: str) -> dict[str, Any]:
        value: bool | str | list[str]
        if self._names.is_secret(setting.name):
            _check_secret(setting)
        if self._names.is_switch(setting.name):
            value = setting.as_bool()
        elif setting.name in self._names.repeating and setting.values:
            value = list(setting.values)
        else:
            value = setting.single()
            if field == "model" and not value.strip():  # as from a shell's unset variable
                raise setting.error("needs a value.")
        try:
            self._parameters[field].process_value(self._context, value)
        except typer.BadParameter as error:
            for pattern, meaning in VALUES.get(setting.name, {}).items():
                if re.fullmatch(pattern, str(value), re.IGNORECASE):
                    if not isinstance(meaning, Verdict):
                        return {field: meaning}
                    self._apply_verdict(setting, meaning)
                    return {field: None}
            reason = error.message.removeprefix("Value error, ")
            complaint = f"Invalid value for '{setting.spelling}': {reason}"
            raise BadSetting(setting.location + complaint) from None
        return {field: value}

    def _check_vllm_flag(self, setting: RawSetting) -> None:
        """Ignores or refuses a flag that only vLLM has, unless its value changes nothing here."""
        verdict = VERDICTS[setting.name]
        value = str(setting.as_bool()).lower() if verdict.switch else " ".join(setting.values)
        if isinstance(parsed := json_or_text(value), dict | list):
            value = json.dumps(parsed, separators=(",", ":"))
        if verdict.harmless in ("MODEL", "REVISION"):
            harmless = value == self._effective_value(verdict.harmless.lower())
        else:
            harmless = verdict.is_harmless(value)
        if not (harmless and setting.values):
            self._apply_verdict(setting, verdict)

    def _apply_verdict(self, setting: RawSetting, verdict: Verdict) -> None:
        if verdict.refused:
            raise setting.error(f"is refused: {verdict.reason}.")
        self.warnings.append(f"{setting.location}{setting.spelling} is ignored: {verdict.reason}.")

    def _effective_value(self, name: str) -> str:
        """Returns the model or the revision that will be used. A variable wins over the file."""
        setting = self._settings.get(name)
        variable = os.environ.get(variable_name(name))
        if setting and setting.values and not (setting.location and variable):
            return setting.values[0]
        return variable or "main"


def _check_secret(setting: RawSetting) -> None:
    for value in setting.values:
        if setting.location and re.fullmatch(r"\$[A-Z_]+|\$\{.*\}|\{.*\}|os\.environ/.*", value):
            variable = variable_name(setting.name.replace("-", "_"))
            raise setting.error(f"looks like a placeholder, and none is filled in. Set {variable}.")
        if setting.spelling == "VLLM_API_KEY" and "," in value:
            raise setting.error("has a comma, which would make two shorter keys of it.")
