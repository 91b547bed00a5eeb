"""The process behind `kvrelay prefill`."""

from engine.loader import load_engine
from kvrelay.internal.membership import check_listening
from kvrelay.internal.node_process import run_until_signalled
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings


def run(settings: PrefillSettings) -> None:
    check_listening(settings, settings.port)
    run_until_signalled(PrefillNode(load_engine(settings), settings), settings.host, settings.port)
