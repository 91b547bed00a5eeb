"""The process behind `kvrelay prefill`."""

from engine.loader import load_engine
from kvrelay.internal.node import run_until_signalled
from kvrelay.internal.rpc import listen
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings


def run(settings: PrefillSettings) -> None:
    listen(settings.host, settings.port).close()  # a busy port should not cost a load first
    run_until_signalled(PrefillNode(load_engine(settings), settings), settings.host, settings.port)
