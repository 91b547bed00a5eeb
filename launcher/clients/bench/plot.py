"""A run as a picture: when first tokens were late, and when streams stalled."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from launcher.clients.bench.outcome import Outcome, Targets

_COLOURS = {"chat": "tab:blue", "rag": "tab:orange"}


def plot(outcomes: Sequence[Outcome], targets: Targets, title: str) -> Figure:
    figure = Figure(figsize=(9, 6), dpi=120, layout="constrained")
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
        _log_scale(axes)
        axes.grid(alpha=0.3)
    gaps.set_ylim(bottom=max(gaps.get_ylim()[0], min(1, 500 * targets.gap)))
    first.set_title(title, parse_math=False)
    first.set_ylabel("Time to first token (s)")
    gaps.set(xlabel="Seconds into the run", ylabel="Gap between tokens (ms)")
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _log_scale(axes: Axes) -> None:
    """Labels 1, 2 and 5 of each decade as plain numbers, and shows at least two of them."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, high / 6), high)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
