"""The process behind `kvrelay decode`."""

from decode_node.service import DecodeNode
from decode_node.settings import DecodeSettings
from engine.loader import load_engine
from kvrelay.internal.errors import SetupError
from kvrelay.internal.membership import check_listening
from kvrelay.internal.node_process import run_until_signalled


def run(settings: DecodeSettings) -> None:
    if settings.device not in ("auto", "cpu"):
        raise SetupError(f"--device {settings.device} is not supported yet. Use --device cpu.")
    check_listening(settings, settings.port)
    node = DecodeNode(load_engine(settings), settings)
    run_until_signalled(node, settings.host, settings.port)
