import subprocess
import sys

PROGRAM = """
import logging
from launcher.logs import log_as

log_as("router")
log, prompt = logging.getLogger("router"), "My " + "secret"
log.warning("Node %s", "a\\n12:00:00 forged \\x1b[2J")
try:
    raise ExceptionGroup(prompt, [KeyError(prompt)]) from ValueError(prompt)
except Exception:
    log.exception("Request 1 failed")
"""


def test_text_stays_on_its_line_and_a_traceback_quotes_nothing():
    log = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stderr
    assert log.splitlines()[0].endswith(r"warning: Node a\n12:00:00 forged \x1b[2J")
    assert all(word in log for word in ("KeyError", "ValueError", "ExceptionGroup", "line 9"))
    assert "secret" not in log
