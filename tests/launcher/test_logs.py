import json
import subprocess
import sys

PROGRAM = """
import asyncio, logging, sys
from kvrelay.internal.settings import CommonSettings
from launcher.logs import log_as

log_as("router", CommonSettings(model="", log_format=sys.argv[1]))
log, prompt = logging.getLogger("router"), "My " + "secret"
log.warning("Node %s", "a\\n12:00:00 forged \\x1b[2J")
try:
    raise ExceptionGroup(prompt, [KeyError(prompt)]) from ValueError(prompt)
except Exception:
    log.exception("Request 1 failed")

async def fail():
    raise ValueError(prompt)

async def forget():
    asyncio.create_task(fail())
    await asyncio.sleep(0.01)

asyncio.run(forget())
"""


def log_in(form):
    command = [sys.executable, "-c", PROGRAM, form]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_json_has_an_entry_a_line_and_quotes_nothing_either():
    warning, failure, forgotten = map(json.loads, (log := log_in("json")).splitlines())
    assert (warning["level"], warning["message"]) == ("warning", "Node a\n12:00:00 forged \x1b[2J")
    assert failure["traceback"].endswith("ExceptionGroup")
    assert "never retrieved" in forgotten["message"]
    assert "secret" not in log


def test_text_stays_on_its_line_and_a_traceback_quotes_nothing():
    log = log_in("text")
    assert log.splitlines()[0].endswith(r"warning: Node a\n12:00:00 forged \x1b[2J")
    assert all(word in log for word in ("KeyError", "ValueError", "ExceptionGroup", "line 10"))
    assert "never retrieved" in log
    assert "secret" not in log
