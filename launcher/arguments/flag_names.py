"""The names that a server's command line and config file may use: kvrelay's own, then vLLM's."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from typing import Any

from launcher.arguments.flags import REPEATED, is_secret
from launcher.arguments.llama_cpp_flags import advice_for
from launcher.arguments.raw_setting import BadSetting, RawSetting
from launcher.arguments.vllm_flags import RENAMED, VERDICTS

_ONLY_IN_FILES = ("version", "models", "router")


class FlagNames:
    def __init__(self, fields: Collection[dataclasses.Field[Any]]) -> None:
        """`fields` are those of all roles."""
        self.own: Mapping[str, dataclasses.Field[Any]] = {
            field.name.replace("_", "-"): field for field in fields
        }
        self.repeating = {name for name, field in self.own.items() if field.type == REPEATED}

    def name_of(self, spelling: str) -> str:
        """Returns a flag's own name for any spelling. The keys after a dot keep underscores."""
        name, dot, path = spelling.strip().lstrip("-").partition(".")
        name = name.replace("_", "-")
        return (name if name in self.own else RENAMED.get(name, name)) + dot + path

    def knows(self, name: str) -> bool:
        flag = name.partition(".")[0]
        return flag in self.own or flag in VERDICTS or flag == "config" or self.is_switch(name)

    def is_secret(self, name: str) -> bool:
        return name in self.own and is_secret(self.own[name])

    def is_switch(self, name: str) -> bool:
        if name in self.own:
            return self.own[name].type in (bool, bool | None)
        if name in VERDICTS:
            return VERDICTS[name].switch
        return name.startswith("no-") and self.is_switch(name[3:])

    def takes_several(self, name: str) -> bool:
        if name in self.own:
            return name in self.repeating
        return name != "config" and "." not in name

    def without_negation(self, setting: RawSetting) -> RawSetting:
        """Turns `no-x` into `x` with the opposite value."""
        negated = setting.name.startswith("no-") and self.is_switch(setting.name)
        if setting.name in self.own or not negated:
            return setting
        values = (str(not setting.as_bool()).lower(),) if setting.values else ()
        return dataclasses.replace(setting, name=setting.name[3:], values=values)

    def unknown_error(self, setting: RawSetting) -> BadSetting:
        """Returns the error for an unknown name, with the nearest known one."""
        kind, dashes = ("setting", "") if setting.location else ("flag", "--")
        if instead := advice_for(setting.name):
            return setting.error(f"is a {kind} of llama.cpp or Ollama, not of kvrelay. {instead}.")
        shown = [name for name, field in self.own.items() if not field.metadata["flag"].hidden]
        names = [*shown, *VERDICTS, *(_ONLY_IN_FILES if setting.location else ["config"])]
        names += [f"no-{name}" for name in names if self.is_switch(name)]
        typed = setting.name.lower()
        # vLLM takes the start of a name for the whole.
        starts = [name for name in names if name.startswith(typed)]
        nearest = difflib.get_close_matches(
            typed, starts or names, n=1, cutoff=0 if starts else 0.6
        )
        advice = f" Did you mean {dashes}{nearest[0]}?" if nearest else ""
        return setting.error(f"is not a {kind} of kvrelay or of vLLM.{advice}")
