"""Reads the YAML of `--config`.

It works on YAML's nodes, which keep their lines and their text: the revision 0123456 is no octal
number. No message quotes a value, since any line may hold a key.
"""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from launcher.arguments.flag_names import FlagNames
from launcher.arguments.raw_setting import BadSetting, RawSetting, json_or_text, parse_bool
from launcher.arguments.scopes import ROLES, check_scope

VERSION = 1

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml takes a tab after a colon
_TAG = "tag:yaml.org,2002:"
_MAX_NODES = 100_000  # in one value. A few lines of aliases can stand for billions.


def read(path: str, names: FlagNames) -> list[RawSetting]:
    root = _compose(path)
    if root is None or root.tag == _TAG + "null":
        return []
    if not isinstance(root, yaml.MappingNode):
        raise BadSetting(f"{_location(path, root)}expected lines such as `port: 8000`.")
    for key, node in root.value:  # first, since a later version may differ in anything else
        if key.value == "version":
            _check_version(node, _location(path, key))

    settings = _Reader(path, names).read_map(root, entry=None, role="")
    for setting in settings:
        is_lone_model = setting.name == "model" and setting.entry is None and setting.values
        if is_lone_model and any(each.entry is not None for each in settings):
            raise setting.error("cannot stand beside `models:`. Move it into that list.")
    return settings


@dataclass(frozen=True)
class _Reader:
    path: str
    names: FlagNames

    def read_map(self, root: yaml.MappingNode, entry: int | None, role: str) -> list[RawSetting]:
        """Reads the whole file, an entry of `models:`, or a role's section of either."""
        settings = []
        lines: dict[str, int] = {}
        for key, node in root.value:
            setting = replace(self._read_key(key, node), entry=entry, role=role)
            is_section = setting.name in ROLES and isinstance(node, yaml.MappingNode) and not role
            if is_section:
                settings += self.read_map(node, entry, setting.name)
            elif setting.name == "models" and entry is None and not role:
                settings += self._read_models(setting, node)
            else:
                setting = self.names.without_negation(self._with_values(setting, node))
                settings += self._checked(setting)
            # `decode:` may come twice: once with addresses, and once as a section.
            name = f"{setting.name}:" if is_section else setting.name
            if name in lines:
                raise setting.error(f"is also set on line {lines[name]}. Keep one of them.")
            lines[name] = key.start_mark.line + 1
        return settings

    def _read_key(self, key: yaml.Node, node: yaml.Node) -> RawSetting:
        location = _location(self.path, key)
        # What follows the name, as in `api-key=k: v`, may be a secret.
        spelling = re.match(r"\s*([\w.+-]*)(.*)", str(key.value), re.DOTALL)
        assert spelling
        if not spelling[1] or spelling[2].strip():
            raise BadSetting(f"{location}expected a name, a colon and a space.")
        setting = RawSetting(self.names.name_of(spelling[1]), (), spelling[1], location)
        try:
            if _count_nodes(node, {}) > _MAX_NODES:
                raise setting.error("is too large.")
        except RecursionError:
            raise setting.error("contains itself.") from None
        return setting

    def _with_values(self, setting: RawSetting, node: yaml.Node) -> RawSetting:
        values = _values(node, self.path)
        nested = node.value if isinstance(node, yaml.MappingNode) else ()
        for inner, _ in nested:
            if self.names.is_secret(self.names.name_of(inner.value)):  # it would be lost, or quoted
                location = _location(self.path, inner)
                raise BadSetting(f"{location}{inner.value} must not be indented.")
        return replace(setting, values=values)

    def _checked(self, setting: RawSetting) -> list[RawSetting]:
        """Returns the setting, or nothing if it sets nothing."""
        if setting.name == "config":
            raise setting.error("cannot be set in a file.")
        is_nested = setting.role or setting.entry is not None
        if setting.name in ROLES and not setting.values:  # a section with its lines commented out
            return []
        if setting.name == "router":
            raise setting.error("is a section, with lines such as `port: 8000` indented under it.")
        if setting.name in ("version", "models") and is_nested:
            raise setting.error("must not be indented.")
        if field := self.names.own.get(setting.name.partition(".")[0]):
            check_scope(setting, field.name)
        return [] if setting.name == "version" else [setting]

    def _read_models(self, models: RawSetting, node: yaml.Node) -> list[RawSetting]:
        if node.tag == _TAG + "null":
            return []
        if not isinstance(node, yaml.SequenceNode):
            raise models.error("is a list, with a line such as `- NAME` or `- model: NAME` each.")
        settings = []
        for entry, item in enumerate(node.value):
            unnamed = RawSetting("model", (), "model", _location(self.path, item), entry)
            if isinstance(item, yaml.MappingNode):
                found = self.read_map(item, entry, role="")
            else:
                found = [self._with_values(unnamed, item)]
            next((each for each in found if each.name == "model"), unnamed).single()
            settings += found
        return settings


def _compose(path: str) -> yaml.Node | None:
    try:
        content = Path(path).expanduser().read_bytes()
        root: yaml.Node | None = yaml.compose(content, _LOADER)  # it knows UTF-16 and BOMs
    except OSError as error:
        raise BadSetting(f"Cannot read the config file {path!r}: {error.strerror}.") from None
    except RuntimeError:  # from ~name
        raise BadSetting(f"Cannot read the config file {path!r}: there is no such user.") from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise BadSetting(f"{path}, line {line}: this is not text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise BadSetting(_explain(error, path, content)) from None
    return root


def _explain(error: yaml.MarkedYAMLError, path: str, content: bytes) -> str:
    """Describes a YAML error. The error's own text would quote the line."""
    # An open quote or a missing colon is noticed only on a later line.
    began_earlier = "scanning a" in (error.context or "") and "tab" not in (error.problem or "")
    mark = error.context_mark if began_earlier else error.problem_mark
    line = mark.line if mark else 0
    problem = re.sub(r" '[^']{2,}'", "", error.problem or "")
    if b"\t" in b"".join(content.splitlines()[line : line + 1]):
        advice = "Indent with spaces, not tabs."
    else:
        advice = "Write `name: value`, and quote a value that starts with a symbol."
    return f"{path}, line {line + 1}: this is not valid YAML ({problem}). {advice}"


def _check_version(node: yaml.Node, location: str) -> None:
    if not (number := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(node.value))):
        raise BadSetting(f"{location}version is that of the file's format, which is {VERSION}.")
    if int(number[1]) > VERSION:
        raise BadSetting(
            f"{location}this file has format version {number[1]}, and this kvrelay reads "
            f"version {VERSION}. Upgrade kvrelay."
        )


def _count_nodes(node: yaml.Node, counted: dict[yaml.Node, int]) -> int:
    """Returns a value's size with its aliases written out, without writing them out."""
    if node not in counted:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in node.value]
        counted[node] = 1 + sum(_count_nodes(child, counted) for child in children)
    return counted[node]


def _values(node: yaml.Node, path: str) -> tuple[str, ...]:
    """Returns the words that would follow the flag on a command line."""
    if not node.tag.startswith(_TAG):
        raise BadSetting(f"{_location(path, node)}quote a value that starts with !.")
    if isinstance(node, yaml.SequenceNode):
        return tuple(value for item in node.value for value in _values(item, path))
    if isinstance(node, yaml.MappingNode):
        return (json.dumps(_as_json(node, path)),)
    if "\0" in node.value:  # no argument of a child could carry it
        raise BadSetting(f"{_location(path, node)}a value cannot hold the character \\0.")
    return () if node.tag == _TAG + "null" else (node.value.strip(),)


def _as_json(node: yaml.Node, path: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(item, path) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        entries = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge" or not isinstance(key.value, str):
                raise BadSetting(f"{_location(path, key)}expected a name, a colon and a space.")
            if key.value in entries:
                raise BadSetting(f"{_location(path, key)}this key is set twice. Keep one of them.")
            entries[key.value] = _as_json(value, path)
        return entries
    if node.tag == _TAG + "null":
        return None
    if node.tag == _TAG + "bool":
        return parse_bool(node.value)
    value = json_or_text(node.value)  # so also 1e6, which is text to YAML 1.1, and "false"
    return value if isinstance(value, int | float) else node.value


def _location(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}: "
