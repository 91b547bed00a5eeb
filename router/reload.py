"""Where a running router gets a new lineup: from its config file, or from `kvrelay serve`."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.signals import Hangups
from kvrelay.internal.settings import parse_address
from router.lineup import Lineup, Listing, UsageReport, check_distinct
from router.service import Service
from router.settings import RouterSettings, check_reloadable

logger = logging.getLogger(__name__)

# Reads the flags, the variables and the config file, and returns the settings of each model.
ReadConfig = Callable[[], Sequence[RouterSettings]]

_POLL_SECONDS = 0.1


def lineup_of(models: Sequence[RouterSettings]) -> Lineup:
    """Checks what can be checked without the models' files."""
    check_distinct(models)
    for settings in models:
        for address in (*settings.prefill, *settings.decode):
            try:
                parse_address(address)
            except ValueError as error:
                raise SetupError(f"{address!r} is not a node's address: {error}.") from error
    return Lineup(models[0], tuple(map(Listing.of, models)))


async def follow_config(
    service: Service, started_with: RouterSettings, hangups: Hangups, read: ReadConfig
) -> None:
    """Reads the config again after each SIGHUP, for ever."""
    keys = started_with.api_key
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if not hangups.take():
            continue
        logger.info("Reloading, on SIGHUP")
        try:
            lineup = await asyncio.to_thread(lambda: lineup_of(read()))
            check_reloadable(replace(started_with, api_key=keys), lineup.settings)
            await service.update(_with_replaced(lineup, service.catalogue.listings))
        except SetupError as error:
            logger.error("The reload failed, and nothing has changed: %s", error)
        except Exception:  # a router must outlive any model's files
            logger.exception("The reload failed, and nothing has changed")
        else:
            keys = lineup.settings.api_key
            names = ", ".join(listing.settings.model_name for listing in lineup.listings)
            logger.info("Reloaded. Models: %s. API keys: %d", names, len(keys))


async def follow_serve(service: Service, link: Connection, number: int) -> None:
    """Takes each lineup that `serve` sends, and reports the demand whenever it changes."""
    report = UsageReport(number)

    async def take_lineups() -> None:
        nonlocal report
        while True:
            await _readable(link)
            lineup: Lineup = link.recv()
            try:
                await service.update(lineup)
                report = UsageReport(lineup.number)
            except SetupError as error:
                report = UsageReport(lineup.number, str(error))
            except Exception:  # a router must outlive any model's files
                logger.exception("A model cannot be read")
                report = UsageReport(lineup.number, "The router cannot read it. Its log says why.")

    async def send_reports() -> None:
        sent = None
        while True:
            latest = replace(report, usage=service.catalogue.usage())
            if latest != sent:
                await asyncio.to_thread(link.send, latest)
                sent = latest
            await asyncio.sleep(_POLL_SECONDS)

    with suppress(EOFError, ConnectionError):  # `serve` closes the link before it stops us
        await asyncio.gather(take_lineups(), send_reports())


async def _readable(link: Connection) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(link.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(link.fileno())


def _with_replaced(lineup: Lineup, before: Sequence[Listing]) -> Lineup:
    """Adds the models whose names go to new ones. They answer until those are ready."""
    keys = {listing.key for listing in lineup.listings}
    names = {name for listing in lineup.listings for name in listing.settings.all_names}
    replaced = [
        replace(listing, replaced=True)
        for listing in before
        if listing.key not in keys and names.intersection(listing.settings.all_names)
    ]
    return replace(lineup, listings=(*lineup.listings, *replaced))
