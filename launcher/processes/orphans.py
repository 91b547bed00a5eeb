"""Keeps a child from outliving its parent. It runs before the slow imports, so it has none."""

import ctypes
import os
import signal
import sys

PARENT_VARIABLE = "_KVRELAY_PARENT_PID"
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Called in a child: has the kernel kill it when its parent ends, in whatever way."""
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent is None:
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != int(parent):  # it ended before the kernel was asked
        sys.exit(1)
