"""Runs every query of the dashboard against a Prometheus that scrapes a mesh under load.

check_compose.py does that for a mesh of its own. For yours, give this its Prometheus's URL.
"""

import argparse
import json
import math
import urllib.parse
from functools import partial
from pathlib import Path

from deployment.checking import Client, eventually

DASHBOARD = Path(__file__).resolve().parent.parent / "compose/monitoring/dashboard.json"
_VARIABLES = {"$__rate_interval": "15m", "$model": ".+"}  # which Grafana would fill in


def values(prometheus: Client, query: str) -> list[float]:
    """Returns the value of each series that has one now."""
    for name, value in _VARIABLES.items():
        query = query.replace(name, value)
    reply = prometheus.get(f"/api/v1/query?{urllib.parse.urlencode({'query': query})}")
    found = [float(series["value"][1]) for series in reply["data"]["result"]]
    return [value for value in found if math.isfinite(value)]


def have_data(prometheus: Client, queries: list[str]) -> bool:
    return all(values(prometheus, query) for query in queries)


def check_dashboard(prometheus: Client) -> None:
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        if queries := [target["expr"] for target in panel.get("targets", ())]:
            eventually(partial(have_data, prometheus, queries), f"data for: {panel['title']}", 20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://localhost:9090")
    check_dashboard(Client(parser.parse_args().url.rstrip("/")))
