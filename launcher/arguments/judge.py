"""Decides whether each given setting is honoured, ignored with a warning, or refused."""

import json
import os
import re
from typing import Any

import typer

from launcher.arguments.flags import variable_name
from launcher.arguments.given import BadSetting, Given, json_or_text
from launcher.arguments.vllm_flags import VALUES, VERDICTS, Verdict
from launcher.arguments.vocabulary import Vocabulary


class Judge:
    """Collects every complaint, so that a pasted command is mended in one go."""

    def __init__(self, context: Any, vocabulary: Vocabulary, givens: dict[str, Given]) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._context = context
        self._vocabulary = vocabulary
        self._parameters = {each.name: each for each in context.command.params}
        self._givens = givens

    def accept_all(self, givens: dict[str, Given]) -> dict[str, Any]:
        """Values for typer, by field. None asks for a default that is None."""
        accepted: dict[str, Any] = {}
        for given in givens.values():
            try:
                accepted |= self._accept(given)
            except BadSetting as error:
                self.errors.append(str(error))
        return accepted

    def _accept(self, given: Given) -> dict[str, Any]:
        field = self._vocabulary.own.get(given.name)
        if not self._vocabulary.knows(given.name) or (
            field and field.metadata["flag"].hidden and given.place
        ):
            raise self._vocabulary.unknown(given)
        if given.place and not given.values and not self._vocabulary.is_secret(given.name):
            return {}  # `revision:` with nothing after it
        if not field:
            self._judge_foreign(given)
        elif field.name in self._parameters:
            return self._accept_own(given, field.name)
        elif not given.place:  # but one file may serve all roles
            command = self._context.info_name
            raise given.error(f"is a flag of another command, not of `kvrelay {command}`.")
        return {}

    def _accept_own(self, given: Given, field: str) -> dict[str, Any]:
        value: bool | str | list[str]
        if self._vocabulary.is_secret(given.name):
            _check_secret(given)
        if self._vocabulary.is_switch(given.name):
            value = given.truth()
        elif given.name in self._vocabulary.repeating and given.values:
            value = list(given.values)
        else:
            value = given.single()
        try:
            self._parameters[field].process_value(self._context, value)
        except typer.BadParameter as error:
            for pattern, meaning in VALUES.get(given.name, {}).items():
                if re.fullmatch(pattern, str(value), re.IGNORECASE):
                    if not isinstance(meaning, Verdict):
                        return {field: meaning}
                    self._pronounce(given, meaning)
                    return {field: None}
            reason = error.message.removeprefix("Value error, ")
            complaint = f"Invalid value for '{given.written}': {reason}"
            raise BadSetting(given.place + complaint) from None
        return {field: value}

    def _judge_foreign(self, given: Given) -> None:
        verdict = VERDICTS[given.name]
        value = str(given.truth()).lower() if verdict.switch else " ".join(given.values)
        if isinstance(parsed := json_or_text(value), dict | list):
            value = json.dumps(parsed, separators=(",", ":"))
        if verdict.harmless in ("MODEL", "REVISION"):
            harmless = value == self._setting(verdict.harmless.lower())
        else:
            harmless = verdict.is_harmless(value)
        if not (harmless and given.values):
            self._pronounce(given, verdict)

    def _pronounce(self, given: Given, verdict: Verdict) -> None:
        if verdict.refused:
            raise given.error(f"is refused: {verdict.reason}.")
        self.warnings.append(f"{given.place}{given.written} is ignored: {verdict.reason}.")

    def _setting(self, name: str) -> str:
        given, variable = self._givens.get(name), os.environ.get(variable_name(name))
        if given and given.values and not (given.place and variable):
            return given.values[0]
        return variable or "main"


def _check_secret(given: Given) -> None:
    for value in given.values:
        if given.place and re.fullmatch(r"\$[A-Z_]+|\$\{.*\}|\{.*\}|os\.environ/.*", value):
            variable = variable_name(given.name.replace("-", "_"))
            raise given.error(f"looks like a placeholder, and none is filled in. Set {variable}.")
        if given.written == "VLLM_API_KEY" and "," in value:
            raise given.error("has a comma, which would make two shorter keys of it.")
