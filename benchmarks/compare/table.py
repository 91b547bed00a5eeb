"""Writes results as the Markdown table of docs/performance.md."""

import statistics
from collections.abc import Sequence
from typing import Any

Result = dict[str, Any]

_COLUMNS = ("Work", "kvrelay", "Others", "Ratio", "Ceiling", "Of the ceiling", "Turns")
_LABELS = {"openvino": "OpenVINO", "vllm": "vLLM", "serve": "kvrelay with 16-bit KV"}


def is_met(result: Result) -> bool:
    by_ratio = result["ratio"] is not None and result["ratio"] >= result["target"]
    target_share = result["target_share"]
    return by_ratio or (target_share is not None and result["share_of_ceiling"] >= target_share)


def markdown(results: Sequence[Result]) -> str:
    """Returns the table, the ceilings, and then which targets were missed."""
    lines = [_line(_COLUMNS), "|---" * len(_COLUMNS) + "|"]
    lines += [_line(_cells(result)) for result in results]
    flops, int8_ops, read_bytes = (
        statistics.median(result[key] for result in results) / 1e9
        for key in ("flops", "int8_ops", "read_bytes")
    )
    lines += ["", f"Ceilings: {flops:.0f} GFLOPS, {int8_ops:.0f} int8 GOPS, {read_bytes:.1f} GB/s."]
    lines += [_miss(result) for result in results if not is_met(result)]
    return "\n".join(lines)


def _cells(result: Result) -> list[str]:
    peers = sorted((name for name in result["runs"] if name in result), key=lambda p: -result[p])
    return [
        result["row"],
        _rate(result["kvrelay"]),
        ", ".join(_peer(result, name) for name in peers),
        f"{result['ratio']:.2f}" if peers else "",
        _rate(result["kvrelay"] / result["share_of_ceiling"]),
        f"{result['share_of_ceiling']:.0%}",
        str(max(map(len, result["runs"].values()))),
    ]


def _peer(result: Result, name: str) -> str:
    variant = result["variants"].get(name)
    label = _LABELS.get(name, name) + (f" `{variant}`" if variant else "")
    return f"{label} {_rate(result[name])}"


def _miss(result: Result) -> str:
    share = f", or {result['target_share']:.0%} of the ceiling" if result["target_share"] else ""
    return f"Not met: {result['row']}. The target is a ratio of {result['target']}{share}."


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{int(tokens_per_second < 100)}f}"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
