"""A run as a picture: when first tokens were late, and when streams stalled."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from launcher.clients.bench.outcome import Outcome, Targets

_COLOURS = {"chat": "tab:blue", "rag": "tab:orange"}


def plot(outcomes: Sequence[Outcome], targets: Targets, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    first, gaps = figure.subplots(2, sharex=True)
    for kind, colour in _COLOURS.items():
        if served := [each for each in outcomes if each.kind == kind and not each.error]:
            first.plot(
                [s.sent for s in served], [s.ttft for s in served], "o", c=colour, label=kind
            )
            times = [at for each in served for at in each.arrivals[1:]]
            lengths = [1000 * gap for each in served for gap in each.gaps]
            gaps.plot(times, lengths, ".", c=colour, markersize=3, alpha=0.5)
    if failed := [each.sent for each in outcomes if each.error]:
        first.plot(failed, [targets.ttft] * len(failed), "x", c="tab:red", label="failed")
    for axes, target in ((first, targets.ttft), (gaps, 1000 * targets.gap)):
        axes.axhline(target, c="gray", linestyle="--", label="target")
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.grid(alpha=0.3)
    gaps.set_ylim(bottom=max(gaps.get_ylim()[0], min(1, 500 * targets.gap)))
    first.set_title(title, parse_math=False)
    first.set_ylabel("Time to first token (s)")
    gaps.set(xlabel="Seconds into the run", ylabel="Gap between tokens (ms)")
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=120)
