"""Times llama.cpp or ik_llama.cpp with its own programs, which pay for no HTTP and no sampling."""

import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.lib.contenders import Work, compute_threads

_WARM_UP_TOKENS = 64
_DECODE_RATE_COLUMN = 7  # of llama-batched-bench's table


class LlamaBench(NamedTuple):
    program: str  # `llama-bench`. Many streams need the `llama-batched-bench` beside it.
    gguf: str
    options: Sequence[str]  # each a switch such as -rtr, or a setting such as -ub=1024
    is_ik: bool

    def measure(self, work: Work) -> float:
        return self._many_streams(work) if work.streams > 1 else self._one_stream(work)

    def _one_stream(self, work: Work) -> float:
        # Flash attention is tried on and off where that is cheap. It wins on long prompts.
        options = {"-fa": "0,1" if work.streams else "1", "-r": "1", "-o": "json"}
        for option in self.options:
            name, _, value = option.partition("=")
            options[name] = value or "1"
        words = [word for option in options.items() for word in option]
        results = json.loads(self._run(self.program, [*words, *self._sizes(work)]))
        return max(float(r["avg_ts"]) for r in results if r["n_prompt"] != _WARM_UP_TOKENS)

    def _sizes(self, work: Work) -> list[object]:
        if not work.streams:
            # A short prompt is the warm-up. llama.cpp's own would be the whole prompt again.
            no_warm_up = [] if self.is_ik else ["--no-warmup"]
            return ["-p", f"{_WARM_UP_TOKENS},{work.context}", "-n", 0, *no_warm_up]
        if self.is_ik:
            return ["-p", 0, "-n", 0, "-gp", f"{work.context},{work.new_tokens}"]
        return ["-p", 0, "-n", work.new_tokens, "-d", work.context]

    def _many_streams(self, work: Work) -> float:
        positions = work.streams * (work.context + work.new_tokens)
        sizes = ["-npp", work.context, "-ntg", work.new_tokens, "-npl", work.streams]
        words = [word for option in self.options for word in option.split("=")]
        program = str(Path(self.program).with_name("llama-batched-bench"))
        output = self._run(program, ["-c", positions, *sizes, *words], with_log=True)
        (row,) = re.findall(r"^\| *(\d.*)\|$", output, re.MULTILINE)
        return float(row.split("|")[_DECODE_RATE_COLUMN])

    def _run(self, program: str, arguments: Sequence[object], *, with_log: bool = False) -> str:
        command = [str(Path(shutil.which(program) or program).absolute())]
        command += ["-m", str(Path(self.gguf).absolute()), "-t", str(compute_threads())]
        command += map(str, arguments)
        with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs
            done = subprocess.run(command, check=False, capture_output=True, text=True, cwd=folder)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
        return done.stdout + done.stderr if with_log else done.stdout
