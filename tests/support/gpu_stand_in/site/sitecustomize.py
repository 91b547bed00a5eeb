"""Python imports this as it starts. It acts only in the processes that would touch a card."""

import contextlib
import json
import os
import sys
from unittest import mock

_command = sys.orig_argv[sys.orig_argv.index("-m") + 1 :] if "-m" in sys.orig_argv else []
_patches = contextlib.ExitStack()  # never closed

if _command[:1] == ["engine.devices.probe"]:
    print(json.dumps([None, 1, 1e12, 1e12]), flush=True)  # one card, as fast as the CPU
    os._exit(0)

if _command[:2] == ["launcher", "decode"]:
    from tests.support.gpu_stand_in.device import standing_in

    _patches.enter_context(standing_in())

if _command[:2] == ["launcher", "doctor"]:
    from tests.support.gpu_stand_in.device import StandIn

    _patches.enter_context(mock.patch("launcher.doctor.examination.Device", StandIn))
    _patches.enter_context(mock.patch("launcher.doctor.gpus._describe_card", lambda *_: "stand-in"))
