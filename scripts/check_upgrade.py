"""Upgrades a mesh of an earlier release to this checkout under load, and rolls it back again.

The release starts from its own Compose files and a config file, and fills its own weight cache.
Both ways go in one order, so the new and the old meet in every pair of roles. It needs git, and
only Python's standard library. It runs a project of its own, and removes it at the end.
"""

import re
import subprocess
import sys
import tempfile
import uuid
from argparse import Namespace
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from deployment.checking import Json, require, under_load
from deployment.compose_project import COMPOSE, ROOT, Project, argument_parser, project_of, router

RELEASE = "320d37b"  # 0.1.0
ROLES = ("prefill", "decode", "router")
CONFIG = """\
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: [small, smol]
max-model-len: 2k
max_num_seqs: 16
kv-cache-memory-bytes: 256MiB
quantization: int8
"""
# Any model goes on repeating this, but only if it understands the KV of the node before it.
REFRAIN = " 4817 violet harbour"


def project_at(
    args: Namespace, checkout: Path, image: str, config_dir: Path
) -> AbstractContextManager[Project]:
    services: Json = {service: {"image": "${IMAGE}"} for service in ("secret", *ROLES)}
    # So that every prompt crosses the network.
    services["router"]["environment"] = {"KVRELAY_DISAGGREGATE": "always"}
    # So that a decode node's streams move to its successor.
    services["decode"]["environment"] = {"KVRELAY_DRAIN_TIMEOUT": "0.1"}
    files = [checkout / "compose/compose.yaml", COMPOSE / "config.yaml", COMPOSE / "balancer.yaml"]
    # Compose would look for it beside the first file, and a release may have none.
    services["balancer"] = {"volumes": [f"{COMPOSE}/nginx.conf:/etc/nginx/kvrelay.conf:ro"]}
    return project_of(args, files, services, IMAGE=image, CONFIG_DIR=str(config_dir))


def unpack(revision: str, folder: Path) -> None:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def write_config(given: Path | None, folder: Path) -> None:
    """Writes the file so that the containers' user can read it."""
    folder.mkdir()
    folder.chmod(0o755)
    path = folder / "kvrelay.yaml"
    path.write_text(given.read_text() if given else CONFIG)
    path.chmod(0o644)


def weight_cache(project: Project) -> set[str]:
    """Returns each file's checksum, size and name."""
    return set(project.shell("decode", "cksum /models/packed/*").splitlines())


def repeats_the_refrain() -> bool:
    body = {"prompt": REFRAIN * 12, "max_tokens": 12, "temperature": 0}
    reply = router.post("/v1/completions", body | {"cache_salt": str(uuid.uuid4())})
    return bool(reply["choices"][0]["text"].startswith(REFRAIN))


def count_moved() -> float:
    counts = re.findall(r'resumptions_total{cause="draining"} (\S+)', router.read("/metrics"))
    return float(counts[0])


def check_replacement(project: Project, what: str) -> None:
    """Runs upgrade.py, as a user would, while clients chat."""
    before = {container["Id"] for container in project.containers(*ROLES)}
    command = [sys.executable, f"{COMPOSE}/upgrade.py", f"--engine={project.engine_program}"]
    repeated = []
    moved = 0.0
    with (
        under_load(router) as tally,
        subprocess.Popen([*command, *project.command], env=project.environment) as upgrade,
    ):
        while upgrade.poll() is None:
            repeated.append(repeats_the_refrain())
            moved = max(moved, count_moved())
    require(upgrade.returncode == 0, f"upgrade.py has done {what}")
    tally.require_no_failure(f"during {what}")
    pairs = {(a.headers["x-kvrelay-prefill"], a.headers["x-kvrelay-decode"]) for a in tally.answers}
    remote = [prefill for prefill, _ in pairs if prefill != "local"]
    require(len(remote) > 2, f"their KV went between {len(remote)} pairs of nodes")
    print(f"    {moved:.0f} requests were moved off a node that drained")
    require(all(repeated), f"{sum(repeated)} of {len(repeated)} other answers had the right text")

    image = project.variables["IMAGE"]
    after = project.containers(*ROLES)
    are_new = not before & {container["Id"] for container in after}
    has_image = all(container["Config"]["Image"].endswith(image) for container in after)
    require(are_new and has_image and len(after) == len(before), f"all {len(after)} run {image}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--release", default=RELEASE, help=f"a git revision. Default: {RELEASE}")
    parser.add_argument("--config", type=Path, help="your own config file, less any key or TLS")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        release, config_dir = Path(scratch, "release"), Path(scratch, "config")
        unpack(args.release, release)
        write_config(args.config, config_dir)
        with (
            project_at(args, release, "kvrelay:check-release", config_dir) as old,
            project_at(args, ROOT, "kvrelay:check", config_dir) as new,
        ):
            print("Building both images. The first time takes some minutes.", flush=True)
            old.compose("build")
            new.compose("build")
            old.up(prefill=1, decode=2, router=1, balancer=1)
            require(repeats_the_refrain(), f"{args.release} answers")
            packed = weight_cache(old)

            check_replacement(new, "the upgrade")
            both = weight_cache(new)
            require(packed <= both, f"the release's {len(packed)} packed files are intact")
            check_replacement(replace(new, variables=old.variables), "the rollback")
            require(weight_cache(old) == both, "the release has packed nothing again")


if __name__ == "__main__":
    main()
