"""`kvrelay status`: a router's /mesh as a table."""

import asyncio
import sys
import time

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.internal.units import format_seconds, format_size
from launcher.clients.api import Api, Json, RequestFailed
from launcher.clients.settings import StatusSettings
from launcher.terminal import printable
from router.lineup import IN_SERVICE

_REFRESH_SECONDS = 1.0
_COLOURS = {"ready": "green", "draining": "yellow", "down": "red", "failed": "red"}
_NAMES = ("Role", "Address", "State", "CPUs")
_FIGURES = (
    "Run\nwait",
    "Back\nlog",
    "KV\nheld",
    "KV\ncached",
    "Cache\nhits",
    "TTFT\nreal",
    "TTFT\npred.",
)


def run(settings: StatusSettings) -> None:
    # Output to a pipe counts as 80 wide, which would fold the addresses.
    console = Console(width=None if sys.stdout.isatty() else 200)
    if settings.watch:
        asyncio.run(_watch(settings, console))
        return
    models, nodes = asyncio.run(_ask_once(settings))
    console.print(describe(models, nodes))
    can_decode = any((node["role"], node["state"]) == ("decode", "ready") for node in nodes)
    if not (can_decode or any(model["state"] in IN_SERVICE for model in models)):
        sys.exit(1)


async def _ask_once(settings: StatusSettings) -> tuple[list[Json], list[Json]]:
    async with Api(settings) as api:
        return await api.mesh()


async def _watch(settings: StatusSettings, console: Console) -> None:
    async with Api(settings) as api:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                try:
                    shown = describe(*await api.mesh())
                except RequestFailed as error:  # a router may be restarting
                    shown = Text(str(error), "red")
                screen = Group(Text(f"{api.url} at {time.strftime('%X')}", "dim"), shown)
                if console.is_terminal:
                    live.update(screen, refresh=True)
                else:
                    console.print(screen)
                await asyncio.sleep(_REFRESH_SECONDS)


def describe(models: list[Json], nodes: list[Json]) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for name in _NAMES:
        table.add_column(name, overflow="fold")
    for name in _FIGURES:
        table.add_column(name, justify="right", no_wrap=True)
    notes = []
    passes = []
    for node in _in_order(nodes):
        address, state = printable(node["address"]), node["state"]
        figures = [] if state == "down" else _figures(node)
        table.add_row(node["role"], Text(address), Text(state, _COLOURS.get(state, "")), *figures)
        passes += [_pass_line(address, each) for each in node.get("passes", ())]
        if node["reason"]:
            notes.append(f"{address}: {node['reason']}")
        notes += [f"{address} to {peer}: {why}" for peer, why in node["failed_links"].items()]
        if failure := (node.get("store") or {}).get("failure"):
            notes.append(f"{address}: its KV store {failure}")
    notes += [f"{model['name']}: {model['reason']}" for model in models if model["reason"]]
    return Group(
        *_model_tables(models),
        table,
        *_store_tables(nodes),
        *passes,
        *(Text(printable(note), "red") for note in notes),
    )


def _model_tables(models: list[Json]) -> list[RenderableType]:
    """Returns a table of the models, unless a lone one's nodes say it all."""
    if len(models) < 2 and all(model["state"] in ("ready", "down") for model in models):
        return []
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for name in ("Model", "Task", "State", "Open", "Nodes"):
        table.add_column(name, overflow="fold")
    for model in models:
        table.add_row(
            Text(printable(model["name"])),
            model["task"],
            Text(model["state"], _COLOURS.get(model["state"], "")),
            str(model["open_requests"]),
            Text(printable(" ".join(model["nodes"]))),
        )
    return [table, ""]


def _store_tables(nodes: list[Json]) -> list[RenderableType]:
    """Returns a table of the bytes stored and each tier's hits, if any node has a store."""
    if not any(node.get("store") for node in nodes):
        return []
    table = Table("Role", "Address", box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for name in ("Stored", "Cap", "Tokens from\nmemory", "Tokens from\ndisk", "Tokens from\npeers"):
        table.add_column(name, justify="right", no_wrap=True)
    for node in _in_order(nodes):
        if node["state"] != "down":
            store = node["store"]
            sizes = [format_size(store[k]) if store else "-" for k in ("stored_bytes", "max_bytes")]
            hits = [f"{node[f'{tier}_hit_tokens']:,}" for tier in ("memory", "disk", "peer")]
            table.add_row(node["role"], Text(printable(node["address"])), *sizes, *hits)
    return ["", table]


def _in_order(nodes: list[Json]) -> list[Json]:
    return sorted(nodes, key=lambda node: (node["role"] != "prefill", node["address"]))


def _pass_line(address: str, each: Json) -> Text:
    tokens = f"tokens {each['begin']:,} to {each['end']:,} of {each['request_id']}"
    line = f"{address}: {each['state']} {tokens}, {each['share']:.0%}"
    if each["state"] == "computing":
        line += f", {format_seconds(each['remaining_seconds'])} left"
    return Text(printable(line))


def _figures(node: Json) -> list[str]:
    room = max(node["kv_tokens_total"], 1)
    figures = [
        node["cpus"] or "any",
        f"{node['running']}/{node['waiting']}",
        format_seconds(node["backlog_seconds"]),
        f"{node['kv_tokens_held'] / room:.0%}",
        f"{node['kv_tokens_cached'] / room:.0%}",
    ]
    if not (recent := node["recent"]):
        return [*figures, "-", "-", "-"]
    hits = recent["cached_tokens"] / recent["prompt_tokens"]
    times = recent["ttft_seconds"], recent["predicted_ttft_seconds"]
    return [*figures, f"{hits:.0%}", *map(format_seconds, times)]
