"""One run, from its settings to its files."""

import asyncio
import contextlib
import dataclasses
import datetime
import gc
import json
import math
import secrets
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import kvrelay
from kvrelay.internal.errors import SetupError
from kvrelay.internal.node.base import STATUS_SECONDS
from kvrelay.internal.paths import user_path
from launcher.clients.api import Api, Json, RequestFailed
from launcher.clients.bench.advice import Usage, advise
from launcher.clients.bench.outcome import Outcome, Targets, summarise
from launcher.clients.bench.plot import plot
from launcher.clients.bench.screen import show
from launcher.clients.bench.traffic import Traffic
from launcher.clients.bench.workload import Planned, plan
from launcher.clients.settings import BenchSettings

FORMAT_VERSION = 1


def run(settings: BenchSettings) -> None:
    began = datetime.datetime.now().astimezone()
    stem = _writable((settings.output or f"bench-{began:%Y%m%d-%H%M%S}").removesuffix(".json"))
    targets = Targets(settings.ttft_slo, settings.gap_slo)
    settings, outcomes, usage = asyncio.run(_measure(settings))
    kinds = sorted({each.kind for each in outcomes})
    whole = len(outcomes) == settings.num_prompts  # Ctrl-C drops the slowest
    advice = advise(outcomes, targets, usage) if usage.after and whole else None
    result: Json = {
        "format_version": FORMAT_VERSION,
        "kvrelay": kvrelay.__version__,
        "began": began.isoformat(timespec="seconds"),
        "settings": _public(settings),
        "seconds": usage.seconds,
        "all": summarise(outcomes, usage.seconds, targets),
        "by_kind": {
            kind: summarise([o for o in outcomes if o.kind == kind], usage.seconds, targets)
            for kind in kinds
        },
        "advice": advice and advice._asdict(),
        "requests": [dataclasses.asdict(each) for each in outcomes],
    }
    show(result)
    title = f"{settings.served_model_name}: {settings.load}, {settings.request_rate:g} a second"
    try:
        Path(f"{stem}.json").write_text(json.dumps(result, indent=1) + "\n")
        plot(outcomes, targets, title).savefig(f"{stem}.png")
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename or stem}: {error.strerror}.") from error
    print(f"Wrote {stem}.json and {stem}.png")
    if not result["all"]["served"]:
        sys.exit(1)


async def _measure(settings: BenchSettings) -> tuple[BenchSettings, list[Outcome], Usage]:
    """Returns the settings with their blanks filled in. After Ctrl-C, it has what had ended."""
    async with Api(settings) as api:
        model = settings.served_model_name or await api.first_model()
        seed = secrets.randbits(32) if settings.seed is None else settings.seed
        options: Json = {"model": model, "max_tokens": settings.max_tokens}
        if settings.ignore_eos:
            options["ignore_eos"] = True
        await _warm_up(api, options)
        before = await _nodes(api, model)
        outcomes, seconds = await _send(api, options, plan(settings, seed))
        usage = Usage(before, await _nodes(api, model) if before else [], seconds)
    return dataclasses.replace(settings, served_model_name=model, seed=seed), outcomes, usage


async def _warm_up(api: Api, options: Json) -> None:
    """Sends one request, which finds a wrong key or model before a whole run has failed on it."""
    hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    try:
        async for _ in api.chat(options | hello):
            pass
    except RequestFailed as error:
        if error.status != 429:
            raise


async def _nodes(api: Api, model: str) -> list[Json]:
    """Returns the model's nodes. Any other server has none."""
    await asyncio.sleep(STATUS_SECONDS[1] * 1.5)  # for their counters to reach the router
    try:
        _, nodes = await api.mesh()
    except RequestFailed:
        return []
    return [node for node in nodes if node.get("model") == model] or nodes


async def _send(api: Api, options: Json, requests: list[Planned]) -> tuple[list[Outcome], float]:
    outcomes: list[Outcome] = []
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    # Redrawn seldom, since that holds up the timing of tokens.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        bar = progress.add_task("Requests", total=len(requests))

        def on_end(outcome: Outcome) -> None:
            outcomes.append(outcome)
            progress.advance(bar)

        gc.freeze()  # a full collection would look like a stall of the server's
        traffic = Traffic(api, options, on_end)
        with contextlib.suppress(asyncio.CancelledError):
            await traffic.send(requests)
        return sorted(outcomes, key=lambda each: each.sent), traffic.seconds


def _writable(stem: str) -> Path:
    path = user_path(stem)
    if path.is_dir():
        raise SetupError(f"--output {stem} is a folder. Add a name, such as {path / 'run'}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise SetupError(f"Cannot write in {path.parent}: {error.strerror}.") from error
    return path


def _public(settings: BenchSettings) -> Json:
    fields = dataclasses.asdict(settings)
    del fields["api_key"]
    return fields | ({"request_rate": "inf"} if math.isinf(settings.request_rate) else {})
