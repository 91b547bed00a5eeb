"""Tries a grammar in a process of its own, which may crash or be stopped.

llguidance recurses once for each link in a chain of rules or of $refs, so a long chain overflows
the stack and ends the process. And a thread that is lost in a huge regex cannot be stopped.
"""

import functools
import resource
import subprocess
import sys
import threading
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 5
HARMLESS_BYTES = 4 * 1024  # a smaller grammar cannot nest deeply enough to overflow a stack
_STACK_BYTES = 1 << 20  # less than any thread that will compile the grammar again


@functools.lru_cache(maxsize=64)  # an agent sends the same tools at every turn
def survives(grammar: bytes) -> bool:
    """Whether compiling the grammar ends in time and without a crash, be it valid or not.

    A trial takes some 0.1 s.
    """
    command = [sys.executable, "-P", __file__]
    # Only a signal counts. Any other failure says nothing about the grammar.
    return subprocess.run(command, input=grammar, capture_output=True).returncode >= 0


def _try(grammar: str) -> None:
    # The model's tokenizer takes too long to build. The first call takes any special token.
    LLMatcher.validate_grammar(grammar)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def run_confined(work: Callable[[], object]) -> None:
    """Runs a child process's work, within the limits of time and stack."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=work).start()


if __name__ == "__main__":
    run_confined(lambda: _try(sys.stdin.buffer.read().decode()))
