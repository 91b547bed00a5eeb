"""Draws every token gap of each server against the time since the long prompt arrived."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks.lib.stall import CHATS, LONG_PROMPT, Stall


def draw(stalls: dict[str, Stall], path: Path) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, stall in stalls.items():
        gaps = [gap for gap in stall.gaps if gap.began > -2]
        [dots] = axes.plot(
            [gap.began + gap.seconds for gap in gaps],
            [1e3 * gap.seconds for gap in gaps],
            ".",
            markersize=2.5,
            label=f"{name}: first token after {stall.ttft:.0f} s",
        )
        axes.axvline(stall.ttft, color=dots.get_color(), linestyle="--", linewidth=1)
    axes.axvline(0, color="gray", linewidth=1)
    axes.set(
        title=f"{CHATS} live chats while a prompt of {LONG_PROMPT:,} tokens is computed",
        xlabel="Seconds since the long prompt arrived",
        ylabel="Gap between a chat's tokens (ms)",
        yscale="log",
        ylim=(5, None),
    )
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, markerscale=4, frameon=False)
    figure.savefig(path, dpi=110)
