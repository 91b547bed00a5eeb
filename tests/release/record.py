"""Records a release, for test_release.py. Run `make install` in a checkout of it, and then here:

python -m tests.release.record CHECKOUT/.venv/bin/python
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

from tests.release.deployment import deploy, run_bench, run_probe, server_facts


def record(python, scratch):
    with deploy(python, scratch) as mesh:
        probed = run_probe(python, mesh)
        facts = probed["facts"] | server_facts(mesh, probed["requests"])
        bench = run_bench(python, mesh, scratch / "bench")
    folder = Path(__file__).with_name(probed["version"])
    folder.mkdir(exist_ok=True)
    for subject, lines in facts.items():
        (folder / f"{subject}.txt").write_text("\n".join(without_implied(lines)) + "\n")
    (folder / "requests.json").write_text(json.dumps(probed["requests"], indent=1) + "\n")
    samples = {"bench.json": bench}
    for resource in ("cores", "memory"):
        samples[f"{resource}-claim.json"] = min(scratch.glob(f"claims/{resource}/*.json"))
    for name, path in samples.items():
        (folder / name).write_text(path.read_text().replace(str(scratch), "."))
    print(f"Wrote {folder}. Add a config.yaml to it, in the release's format.")


def without_implied(facts):
    """Sorts the facts. Of `x exists`, `x is a number` and `x = 3`, it keeps the strongest."""
    implied = set()
    for fact in facts:
        if match := re.fullmatch(r"(.*?) = .*", fact):
            implied |= {f"{match[1]} is a string", f"{match[1]} is a number"}
        elif match := re.fullmatch(r"(.*) is a (string|number|boolean)", fact):
            implied.add(f"{match[1]} exists")
    return sorted(set(facts) - implied)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment in which the release is installed")
    with tempfile.TemporaryDirectory() as scratch:
        record(parser.parse_args().python, Path(scratch))
