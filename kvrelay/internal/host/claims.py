"""How nodes on one host, in containers or not, tell each other what they have taken.

A claim is a file in a shared folder. It counts while its process holds a lock on it, so a killed
node strands nothing.
"""

import fcntl
import json
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from kvrelay.internal.errors import SetupError, is_disk_full
from kvrelay.internal.paths import user_path

log = logging.getLogger(__name__)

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
            with self._lock():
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
        """Publishes this process's claim, unless the disk is full. Call it inside `deciding`.

        The claim lasts until `release`, or as long as this object.
        """
        self.release()
        try:
            self._held = self._publish(claim)
        except OSError as error:
            if not is_disk_full(error):
                raise
            log.warning("%s is full, so other nodes cannot count this one", self._folder)

    def release(self) -> None:
        if self._held:
            self._held.close()

    def _lock(self) -> AbstractContextManager[object]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = (self._folder / "lock").open("a")
        except OSError as error:
            if not is_disk_full(error):
                raise
            return nullcontext()  # without a lock file, no one has made a claim
        fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def _publish(self, claim: Claim) -> IO[str]:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / "draft"
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **claim}) + "\n")
        file = draft.open("r+")
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.rename(self._folder / f"{self.name}.json")  # so that it is never seen unlocked
        return file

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
