"""Which of a config file's settings apply to which model and role."""

import dataclasses
import os
from collections.abc import Sequence

from decode_node.settings import DecodeSettings
from kvrelay.internal.settings import CommonSettings
from launcher.arguments.raw_setting import BadSetting, RawSetting, by_name
from prefill_node.settings import PrefillSettings
from router.settings import SHARED_BY_MODELS, RouterSettings

ROLES: dict[str, type[CommonSettings]] = {
    "router": RouterSettings,
    "prefill": PrefillSettings,
    "decode": DecodeSettings,
}
# These make a model's fingerprint, its names or its pictures' digests, on which its router and its
# nodes must agree.
_SHARED_BY_ROLES = {
    "model",
    "revision",
    "hf_overrides",
    "load_format",
    "task",
    "lora_modules",
    "mm_processor_kwargs",
}


def check_scope(setting: RawSetting, field: str) -> None:
    """Refuses one of kvrelay's own settings in a place where it could not take effect."""
    if setting.role and field in _SHARED_BY_ROLES:
        raise setting.error(f"is the same for all roles. Move it out of `{setting.role}:`.")
    if setting.role and field not in _fields_of(setting.role):
        takers = [f"`{role}:`" for role in ROLES if field in _fields_of(role)]
        advice = f"It belongs under {' or '.join(takers)}." if takers else "Do not indent it."
        raise setting.error(f"is not a setting of `{setting.role}:`. {advice}")
    is_for_a_node = setting.role in ("prefill", "decode")  # which has a process to itself
    if setting.entry is not None and field in SHARED_BY_MODELS and not is_for_a_node:
        raise setting.error("is the same for all models. Move it out of `models:`.")


def settings_for(
    in_file: Sequence[RawSetting], entry: int | None, role: str
) -> dict[str, RawSetting]:
    """Returns what the file says to one role of one model. The narrower place wins."""
    merged: dict[str, RawSetting] = {}
    for scope in dict.fromkeys([(None, ""), (None, role), (entry, ""), (entry, role)]):
        merged |= by_name(each for each in in_file if (each.entry, each.role) == scope)
    return merged


def choose_models(
    in_file: Sequence[RawSetting], given: Sequence[str]
) -> list[tuple[RawSetting | None, int | None]]:
    """Returns each MODEL, with its entry under `models:` if it has one.

    Those `given` on the command line or in the variable take the place of the file's.
    """
    entries = {s.entry: s for s in in_file if s.name == "model" and s.entry is not None}
    if not given:
        return [(model, entry) for entry, model in entries.items()] or [(None, None)]
    chosen: list[tuple[RawSetting | None, int | None]] = []
    for name in given:
        entry = _entry_named(in_file, name)
        model = RawSetting("model", (name,), "MODEL") if entry is None else entries[entry]
        chosen.append((model, entry))
    return chosen


def _entry_named(in_file: Sequence[RawSetting], name: str) -> int | None:
    for key in ("served-model-name", "model"):
        found = [s for s in in_file if s.name == key and s.entry is not None and _has(s, name)]
        if len(found) > 1:
            raise BadSetting(
                f"{found[1].location}an earlier entry has this {key} too. "
                "Give each its own served-model-name, and use that as MODEL."
            )
        if found:
            return found[0].entry
    return None


def _has(setting: RawSetting, name: str) -> bool:
    return os.path.normpath(name) in map(os.path.normpath, setting.values)


def _fields_of(role: str) -> set[str]:
    return {field.name for field in dataclasses.fields(ROLES[role])}
