"""Splits a command line as vLLM's users write it. What each flag means is decided later."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from launcher.arguments.given import BadSetting, Given, truth
from launcher.arguments.vllm_flags import RENAMED
from launcher.arguments.vocabulary import Vocabulary

# Typographic dashes count, or a flag from a web page could pass for a value of the one before.
_FLAG = re.compile(r"([-\u2010-\u2015\u2212]+(?!\d)[^=\s]+)(?:[=\s](.*))?", re.DOTALL)


@dataclass
class CommandLine:
    givens: list[Given] = field(default_factory=list)
    # Where in `givens` several words follow one flag. The last of them may be MODEL instead.
    runs: list[int] = field(default_factory=list)

    def values_of(self, name: str) -> list[str]:
        return [given.single() for given in self.givens if given.name == name]

    def take_model_from_run(self) -> None:
        run = self.givens[self.runs[0]]
        self.givens[self.runs[0]] = replace(run, values=run.values[:-1])
        self.givens.append(Given("model", run.values[-1:], "MODEL"))


def split(arguments: Sequence[str], vocabulary: Vocabulary) -> CommandLine:
    line, words = CommandLine(), deque(arguments)
    models: list[str] = []
    while words:
        word = words.popleft()
        if word == "--":
            models += words
            break
        if level := re.fullmatch(r"-O(\d)", word):
            word = f"-O={level[1]}"
        if not (flag := _FLAG.fullmatch(word)):
            models += [word] if word.strip() else []  # a space after a line's backslash makes one
            continue
        given = Given(vocabulary.name_of(flag[1]), (), flag[1])
        if _may_be_a_key(given, line, vocabulary):
            given = replace(given, written=f"The word after {line.givens[-1].written}'s value")
        values = [flag[2]] if flag[2] is not None else _take_values(given.name, words, vocabulary)
        if len(values) > 1:
            line.runs.append(len(line.givens))
        line.givens.append(vocabulary.without_negation(replace(given, values=tuple(values))))
    line.givens += [Given("model", (model,), "MODEL") for model in models]
    if len(set(line.values_of("model"))) > 1:  # not quoted, since it may be a key
        raise BadSetting("There is an extra argument beside MODEL. Quote a value that has spaces.")
    return line


def _take_values(name: str, words: deque[str], vocabulary: Vocabulary) -> list[str]:
    if vocabulary.is_switch(name):
        return [words.popleft() if words and truth(words[0]) is not None else "true"]
    # After `--revision $UNSET`, the next flag must not be swallowed. But a key may start with -.
    if not words or words[0].startswith("--") or (words[0][:1] == "-" and words[0][1:] in RENAMED):
        return []
    if _FLAG.fullmatch(words[0]) and not vocabulary.is_secret(name):
        return []
    values = [words.popleft()]
    while vocabulary.takes_several(name) and words and not _FLAG.fullmatch(words[0]):
        if not (word := words.popleft()).isspace():
            values.append(word)
    return values


def _may_be_a_key(given: Given, line: CommandLine, vocabulary: Vocabulary) -> bool:
    after_secret = bool(line.givens) and vocabulary.is_secret(line.givens[-1].name)
    return after_secret and not given.written.startswith("--") and not vocabulary.knows(given.name)
