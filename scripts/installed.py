"""Runs the kvrelay that is installed beside this Python, as if its environment were activated."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 280


def environment() -> dict[str, str]:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path}


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """Runs a `kvrelay serve` command on free ports, and yields its URL once it is ready."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"Not done in {TIMEOUT_SECONDS} s."))
    signal.alarm(TIMEOUT_SECONDS)
    variables = environment() | {"KVRELAY_PORT": "0", "KVRELAY_GRPC_PORT": "0"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            urls = (url for line in server.stdout for url in re.findall(r"http://[\d.:]+\d", line))
            yield next(urls, None) or sys.exit("kvrelay serve ended before it was ready.")
        finally:
            server.terminate()
