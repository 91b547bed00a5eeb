"""Splits a command line as vLLM's users write it. What each flag means is decided later."""

import os
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from launcher.arguments.flag_names import FlagNames
from launcher.arguments.raw_setting import BadSetting, RawSetting, parse_bool
from launcher.arguments.vllm_flags import RENAMED

# Typographic dashes count, or a flag from a web page could pass for a value of the one before.
_FLAG = re.compile(r"([-\u2010-\u2015\u2212]+(?!\d)[^=\s]+)(?:[=\s](.*))?", re.DOTALL)
# It quotes nothing, since the argument may be a key.
EXTRA_ARGUMENT = "There is an extra argument beside MODEL. Quote a value that has spaces."


@dataclass
class CommandLine:
    settings: list[RawSetting] = field(default_factory=list)
    # Where in `settings` several words follow one flag. The last of them may be MODEL instead.
    runs: list[int] = field(default_factory=list)

    def values_of(self, name: str) -> list[str]:
        return [setting.single() for setting in self.settings if setting.name == name]

    def take_model_from_run(self) -> None:
        run = self.settings[self.runs[0]]
        if run.name == "api-key" and any(map(_looks_like_a_model, run.values[1:-1])):
            raise run.error("would take a model's name for a key. Put the MODELs first.")
        self.settings[self.runs[0]] = replace(run, values=run.values[:-1])
        self.settings.append(RawSetting("model", run.values[-1:], "MODEL"))


def split(arguments: Sequence[str], names: FlagNames) -> CommandLine:
    line = CommandLine()
    words = deque(arguments)
    models: list[tuple[int, str]] = []  # each after so many flags
    while words:
        word = words.popleft()
        if word == "--":
            models += [(len(line.settings), each) for each in words]
            break
        if level := re.fullmatch(r"-O(\d)", word):
            word = f"-O={level[1]}"
        if not (flag := _FLAG.fullmatch(word)):
            if word.strip():  # a space after a line's backslash makes a blank word
                models.append((len(line.settings), word))
            continue
        setting = RawSetting(names.name_of(flag[1]), (), flag[1])
        if _may_be_a_key(setting, line, names):
            setting = replace(
                setting, spelling=f"The word after {line.settings[-1].spelling}'s value"
            )
        values = [flag[2]] if flag[2] is not None else _take_values(setting.name, words, names)
        if len(values) > 1:
            line.runs.append(len(line.settings))
        line.settings.append(names.without_negation(replace(setting, values=tuple(values))))
    line.settings += [RawSetting("model", (model,), "MODEL") for _, model in models]
    if len(set(line.values_of("model"))) > 1 and not _are_models(models, line, names):
        raise BadSetting(EXTRA_ARGUMENT + " Put several MODELs together, before the flags.")
    return line


def _are_models(words: list[tuple[int, str]], line: CommandLine, names: FlagNames) -> bool:
    """Whether several loose words are MODELs, and none is the rest of a value or a second key."""
    places = {place for place, _ in words}
    if len(places) != 1 or len(words) < len(line.values_of("model")):
        return False
    place = places.pop()
    return place == 0 or not names.is_secret(line.settings[place - 1].name)


def _take_values(name: str, words: deque[str], names: FlagNames) -> list[str]:
    """Removes the flag's values from the front of `words`, and returns them."""
    if names.is_switch(name):
        return [words.popleft() if words and parse_bool(words[0]) is not None else "true"]
    # After `--revision $UNSET`, the next flag must not be swallowed. But a key may start with -.
    if not words or words[0].startswith("--") or (words[0][:1] == "-" and words[0][1:] in RENAMED):
        return []
    if _FLAG.fullmatch(words[0]) and not names.is_secret(name):
        return []
    values = [words.popleft()]
    while names.takes_several(name) and words and not _FLAG.fullmatch(words[0]):
        word = words.popleft()
        if not word.isspace():
            values.append(word)
    return values


def _looks_like_a_model(word: str) -> bool:
    """Keys are written in base64, of which one alphabet has the slash and the other the dash.

    A key may have both, as in `sk-ab/cd=`. But a model's name has no `+` and no `=`.
    """
    is_a_name = "/" in word and bool(re.search(r"[-.]", word)) and not re.search(r"[+=]", word)
    return is_a_name or os.access(word, os.F_OK)


def _may_be_a_key(setting: RawSetting, line: CommandLine, names: FlagNames) -> bool:
    """Whether what looks like a flag may be a second secret, which no message may quote."""
    after_secret = bool(line.settings) and names.is_secret(line.settings[-1].name)
    return after_secret and not setting.spelling.startswith("--") and not names.knows(setting.name)
