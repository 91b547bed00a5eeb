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

FORMAT_VERSION = 1  # a claim of another is not counted

Claim = dict[str, Any]


class Claims:
    """The claims on one `resource`, of which this process may hold one."""

    def __init__(self, folder: str, resource: str) -> None:
        self._folder = Path(folder).expanduser() / resource
        self.name = f"{time.time_ns()}-{secrets.token_hex(4)}"  # sorts by age
        self._held: IO[str] | None = None

    def live(self) -> dict[str, Claim]:
        """Returns the live claims by name, oldest first. Removes those whose process has ended."""
        found = {path.stem: _read_if_held(path) for path in sorted(self._folder.glob("*.json"))}
        return {name: claim for name, claim in found.items() if claim}

    @contextmanager
    def deciding(self) -> Iterator[list[Claim]]:
        """Yields the others' claims. No one else decides until the block ends."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield [claim for name, claim in self.live().items() if name != self.name]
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


def _read_if_held(path: Path) -> Claim | None:
    try:
        with path.open() as file:
            if _is_locked(file):
                claim = dict(json.load(file))
                return claim if claim.get("format_version") == FORMAT_VERSION else None
            path.unlink()
    except (OSError, ValueError, TypeError):  # another reader has removed it, or it is no claim
        pass
    return None


def _is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
