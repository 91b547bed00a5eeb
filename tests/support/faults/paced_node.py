"""`kvrelay`, with a pause after each piece of work, so that a tiny model can be hit in any stage.

The first argument is a file of the pause's seconds and its first piece. At "inf", compute hangs.

With PACED_TOKEN_SECONDS a node claims to take that long for a token, so that routers make chains.
PACED_PATIENCE scales the times after which a peer counts as lost.
"""

import itertools
import os
import sys
import time
from pathlib import Path
from typing import Any

from kvrelay.internal.net import rpc
from kvrelay.internal.node import failed_links, watchdog
from kvrelay.internal.node.compute_thread import ComputeThread, Worker
from kvrelay.internal.scheduling.cost import Cost
from launcher import cli


def claim_speed(token_seconds: float) -> None:
    from engine.speed import Speedometer

    Speedometer.cost = lambda self: Cost(0, token_seconds, 0)  # type: ignore[method-assign]


def scale_timeouts(scale: float) -> None:
    from router.mesh.nodes import node

    node.SILENCE_SECONDS *= scale
    watchdog.STUCK_SECONDS *= scale
    failed_links._PROBE_SECONDS *= scale
    failed_links._ANSWER_SECONDS *= scale
    for options in (rpc._SHARED_OPTIONS, rpc._CHANNEL_OPTIONS, rpc._SERVER_OPTIONS):
        times = [(name, round(ms * scale)) for name, ms in options if name.endswith("_ms")]
        options[:] = (dict(options) | dict(times)).items()


def main() -> None:
    pace, create = Path(sys.argv.pop(1)), ComputeThread.__init__
    if sys.argv[1] == "prefill" and (token_seconds := os.getenv("PACED_TOKEN_SECONDS")):
        claim_speed(float(token_seconds))
    if patience := os.getenv("PACED_PATIENCE"):
        scale_timeouts(float(patience))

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
            while (left := since + pause_after(piece) - time.monotonic()) > 0:
                time.sleep(min(left, 0.01))
            return True

        worker.step = paced_step  # type: ignore[method-assign]
        create(self, worker, *rest)

    ComputeThread.__init__ = create_paced  # type: ignore[assignment,method-assign]
    cli.main()


if __name__ == "__main__":
    main()
