"""A run's result in the terminal."""

from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay.internal.units import format_seconds
from launcher.clients.api import Json
from launcher.clients.bench.outcome import PERCENTILES

_MOST_ERRORS = 3


def show(result: Json) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    total, settings = result["all"], result["settings"]
    console.print(_latencies(result))
    console.line()
    if total["requests"] < settings["num_prompts"]:
        console.print("Stopped early. Requests that were still open are left out.", style="yellow")
    console.print(
        f"Served {total['served']} of {total['requests']} in {result['seconds']:.0f} s: "
        f"{total['served_per_second']:.2f} requests and "
        f"{total['output_tokens_per_second']:.0f} output tokens a second.\n"
        f"Goodput: {total['goodput_per_second']:.2f} requests a second. "
        f"{total['within_targets']} had a TTFT within {format_seconds(settings['ttft_slo'])} "
        f"and a mean gap within {format_seconds(settings['gap_slo'])}."
    )
    for error, count in Counter(total["errors"]).most_common(_MOST_ERRORS):
        console.print(f"{count} failed: {error}", style="red")
    if advice := result["advice"]:
        remedy = "" if advice["add"] == "nothing" else f" Add {advice['add']} there."
        console.print(f"\nBottleneck: {advice['bottleneck']}.{remedy}", style="bold")
        console.print(advice["reason"])


def _latencies(result: Json) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for name in (*(f"p{percent}" for percent in PERCENTILES), "max"):
        table.add_column(name, justify="right")
    rows = {"TTFT": result["all"]["ttft_seconds"]}
    if len(kinds := result["by_kind"]) > 1:
        rows |= {f"  {kind}": figures["ttft_seconds"] for kind, figures in kinds.items()}
    rows["Token gap"] = result["all"]["gap_seconds"]
    rows["A request's mean gap"] = result["all"]["mean_gap_seconds"]
    for name, spread in rows.items():
        table.add_row(name, *map(format_seconds, (spread or {}).values()))
    return table
