"""Speed, memory and quality measurements. docs/performance.md has the commands and figures.

Each runs as `python -m benchmarks.NAME`. One of several files is a package here. One of a single
file lies in a group, which is no part of its name.
"""

from pathlib import Path

GROUPS = [Path(__file__).parent / name for name in ("accuracy", "engine_speed", "mesh_speed")]

__path__ += map(str, GROUPS)
