"""Prints a benchmark's results, and saves them with the hardware that they came from."""

import datetime
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import kvrelay

FORMAT_VERSION = 1
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def show(row: dict[str, Any]) -> dict[str, Any]:
    print(", ".join(f"{key}: {_rounded(value)}" for key, value in row.items()), flush=True)
    return row


def save(name: str, rows: Sequence[dict[str, Any]]) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    content = {
        "format_version": FORMAT_VERSION,
        "kvrelay": kvrelay.__version__,
        "date": datetime.date.today().isoformat(),
        "cpu": cpu[1] if cpu else os.uname().machine,
        "cpus": len(os.sched_getaffinity(0)),
        "results": _rounded(list(rows)),
    }
    path = _path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")
    print(f"Saved {path}")


def load(name: str) -> list[dict[str, Any]]:
    """Returns the rows that were saved last under this name, if any were."""
    path = _path(name)
    return list(json.loads(path.read_text())["results"]) if path.exists() else []


def _path(name: str) -> Path:
    return Path("build/benchmarks", f"{name}.json")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
