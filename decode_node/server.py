"""The process behind `kvrelay decode`."""

from decode_node.service import DecodeNode
from decode_node.settings import DecodeSettings
from engine.loader import load_engine
from kvrelay.internal.errors import SetupError
from kvrelay.internal.node import run_until_signalled
from kvrelay.internal.rpc import listen


def run(settings: DecodeSettings) -> None:
    if settings.device not in ("auto", "cpu"):
        raise SetupError(f"--device {settings.device} is not supported yet. Use --device cpu.")
    listen(settings.host, settings.port).close()  # a busy port should not cost a load first
    node = DecodeNode(load_engine(settings), settings)
    run_until_signalled(node, settings.host, settings.port)
