"""The command. It imports the rest late, so that `--help` does not load torch."""

import faulthandler
import os
import sys

from kvrelay.internal.errors import SetupError
from launcher.doctor.settings import DoctorSettings


def run_doctor(settings: DoctorSettings) -> None:
    """Check this machine and its kernels. With MODEL, estimate its memory and its TTFT."""
    if settings.context and not settings.model:
        raise SetupError("--context needs a model: kvrelay doctor MODEL --context N")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would litter the report
    faulthandler.enable()  # a bad kernel or driver may crash this process
    from launcher.doctor.examination import examine

    sys.exit(0 if examine(settings) else 1)
