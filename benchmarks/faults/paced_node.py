"""`kvrelay`, with a pause after each piece of work. The first argument is a file of its seconds.

So a tiny model stays in a stage for long enough to be hit there. At "inf", compute hangs.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvrelay.internal.compute_thread import ComputeThread
from launcher import cli


def main() -> None:
    pace, create = Path(sys.argv.pop(1)), ComputeThread.__init__

    def create_paced(self: ComputeThread, step: Callable[[], bool], *rest: Any) -> None:
        def paced_step() -> bool:
            worked, since = step(), time.monotonic()
            while worked and time.monotonic() - since < float(pace.read_text() or 0):
                time.sleep(0.002)
            return worked

        create(self, paced_step, *rest)

    ComputeThread.__init__ = create_paced  # type: ignore[assignment,method-assign]
    cli.main()


if __name__ == "__main__":
    main()
