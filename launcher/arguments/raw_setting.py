"""A setting as the user wrote it, on the command line or in a file, before it is checked."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


class BadSetting(Exception):
    """A setting cannot be used. The text is for the user, and never holds a secret."""


@dataclass(frozen=True)
class RawSetting:
    name: str  # such as max-model-len, or speculative-config.method for a key of a JSON value
    values: tuple[str, ...]
    spelling: str  # the name as the user spelt it
    location: str = ""  # such as "a.yaml, line 3: "
    entry: int | None = None  # which of a file's `models:` it is under
    role: str = ""  # the section of a file that it is in

    def error(self, complaint: str) -> BadSetting:
        return BadSetting(f"{self.location}{self.spelling} {complaint}")

    def single(self) -> str:
        if len(self.values) != 1:
            raise self.error("takes one value." if self.values else "needs a value.")
        return self.values[0]

    def as_bool(self) -> bool:
        if (value := parse_bool(self.single())) is None:
            raise self.error("is true or false.")
        return value


def parse_bool(text: str) -> bool | None:
    return _BOOLEANS.get(text.strip().lower())


def json_or_text(text: str) -> Any:
    """Returns the text's value as JSON, or the text itself if it is not JSON.

    Python's True and False count too: as text, both would be true to a chat template.
    """
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def by_name(settings: Iterable[RawSetting], repeating: Iterable[str] = ()) -> dict[str, RawSetting]:
    """Merges the settings by name. The last one wins, unless the name is in `repeating`.

    A dotted name adds a key to its flag's JSON object.
    """
    merged: dict[str, RawSetting] = {}
    for setting in sorted(settings, key=lambda setting: "." in setting.name):
        name, dot, path = setting.name.partition(".")
        before = merged.get(name)
        if dot:
            whole = json_or_text(before.single()) if before else {}
            _put(whole, path, setting)
            setting = replace(setting, name=name, values=(json.dumps(whole),))
        elif before and name in repeating and setting.values:
            setting = replace(setting, values=before.values + setting.values)
        merged[name] = setting
    return merged


def _put(whole: Any, path: str, setting: RawSetting) -> None:
    """Writes a dotted setting into a JSON value: `a.b` sets a key, and `a.b+` appends to a list."""
    *outer, last = path.removesuffix("+").split(".")
    try:
        for key in outer:
            whole = whole.setdefault(key, {})
        if path.endswith("+"):
            whole.setdefault(last, []).extend(map(json_or_text, setting.single().split(",")))
        else:
            whole[last] = json_or_text(setting.single())
    except (AttributeError, TypeError):
        raise setting.error("adds to a value that is not a JSON object or list.") from None
