"""`kvrelay`, with a pause after each piece of work, so that a tiny model can be hit in any stage.

The first argument is a file of the pause's seconds and its first piece. At "inf", compute hangs.
"""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

from kvrelay.internal.node.compute_thread import ComputeThread, Worker
from launcher import cli


def main() -> None:
    pace, create = Path(sys.argv.pop(1)), ComputeThread.__init__

    def pause_after(piece: int) -> float:
        seconds, from_piece = pace.read_text().split()
        return float(seconds) if piece >= int(from_piece) else 0

    def create_paced(self: ComputeThread, worker: Worker, *rest: Any) -> None:
        pieces, step = itertools.count(1), worker.step

        def paced_step() -> bool:
            if not step():
                return False
            piece, since = next(pieces), time.monotonic()
            worker.publish()  # so that the status counts this piece during its pause
            while time.monotonic() - since < pause_after(piece):
                time.sleep(0.002)
            return True

        worker.step = paced_step  # type: ignore[method-assign]
        create(self, worker, *rest)

    ComputeThread.__init__ = create_paced  # type: ignore[assignment,method-assign]
    cli.main()


if __name__ == "__main__":
    main()
