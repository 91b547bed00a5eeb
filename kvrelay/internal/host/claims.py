"""How nodes on one host, in containers or not, tell each other what they have taken.

A claim is a file in a shared folder. It counts while its process holds a lock on it, so a killed
node strands nothing.
"""

import fcntl
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path

# New keys need no new version. A node does not start beside a claim that it cannot count.
FORMAT_VERSION = 1

Claim = dict[str, Any]


class Claims:
    """The claims on one `resource`, of which this process may hold one."""

    def __init__(self, folder: str, resource: str) -> None:
        self._folder = user_path(folder) / resource
        self.name = f"{time.time_ns()}-{secrets.token_hex(4)}"  # sorts by age
        self._held: IO[str] | None = None

    def live(self) -> dict[str, Claim]:
        """Returns the live claims by name, oldest first. Removes those whose process has ended."""
        return {name: claim for name, claim in self._all().items() if _is_understood(claim)}

    @contextmanager
    def deciding(self) -> Iterator[list[Claim]]:
        """Yields the others' claims. No one else decides until the block ends.

        Raises SetupError if one has another format. To skip it would overcommit the host.
        """
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                others = {name: claim for name, claim in self._all().items() if name != self.name}
                for name, claim in others.items():
                    if not _is_understood(claim):
                        raise _another_format(self._folder / f"{name}.json", claim)
                yield list(others.values())
        except OSError as error:
            raise SetupError(
                f"--claims-dir: cannot use {self._folder}: {error.strerror}."
            ) from error

    def hold(self, claim: Claim) -> None:
        """Publishes this process's claim. Call it inside `deciding`.

        The claim lasts until `release`, or as long as this object.
        """
        self.release()
        draft = self._folder / "draft"
        file = draft.open("w")
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps({"format_version": FORMAT_VERSION, **claim}), file=file, flush=True)
        draft.rename(self._folder / f"{self.name}.json")  # so that it is never seen unlocked
        self._held = file

    def release(self) -> None:
        if self._held:
            self._held.close()

    def _all(self) -> dict[str, Claim]:
        found = {path.stem: _read_if_held(path) for path in sorted(self._folder.glob("*.json"))}
        return {name: claim for name, claim in found.items() if claim is not None}


def _is_understood(claim: Claim) -> bool:
    return claim.get("format_version") == FORMAT_VERSION


def _another_format(path: Path, claim: Claim) -> SetupError:
    return SetupError(
        f"--claims-dir: a running node holds {path} in format version "
        f"{claim.get('format_version', 'unknown')}, and this kvrelay reads version "
        f"{FORMAT_VERSION}. Stop that node, or run its release here too."
    )


def _read_if_held(path: Path) -> Claim | None:
    """Returns None if no process holds the file, and an empty claim if it is no JSON object."""
    try:
        with path.open() as file:
            if _is_locked(file):
                return dict(json.load(file))
            path.unlink()
    except (ValueError, TypeError):
        return {}
    except OSError:  # another reader has removed it
        pass
    return None


def _is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
