"""Installs kvrelay as users do, and serves with it: at the newest and at the lowest dependencies.

It takes a wheel, or a git URL, of which pip makes a wheel just as `pip install` would. Both
installs run smoke_test.py, and the newest also the walkthrough.

Neither install reads constraints.txt, which would hide a wrong range in pyproject.toml.

torch is the exception. Both environments borrow the torch of the Python that runs this script,
because PyPI's builds, the newest and the lowest alike, bring gigabytes of CUDA libraries. The
lowest torch that we allow is the one that `make test-ipex` runs on.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from installed import ROOT
from packaging.requirements import Requirement

SCRIPTS = {"newest": ["smoke_test.py", "walkthrough.py"], "lowest": ["smoke_test.py"]}


def lowest_pins() -> list[str]:
    """Pins each direct dependency but torch to the lowest version that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = []
    for requirement in map(Requirement, project["dependencies"]):
        [floor] = [each.version for each in requirement.specifier if each.operator == ">="]
        if requirement.name != "torch":
            pins.append(f"{requirement.name}=={floor}")
    return pins


def borrow_torch(environment: Path) -> str:
    """Links this Python's torch into the environment. Returns the pin that keeps pip to it."""
    torch = metadata.distribution("torch")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    for name in {file.parts[0] for file in torch.files or ()} - {".."}:
        (packages / name).symlink_to(str(torch.locate_file(name)))
    return f"torch=={torch.version}"


def install(wheel: Path, versions: str, environment: Path) -> None:
    venv.create(environment, with_pip=True)
    pins = [borrow_torch(environment), *(lowest_pins() if versions == "lowest" else [])]
    pip = environment / "bin/pip"
    subprocess.run([pip, "install", "--quiet", "--no-compile", wheel, *pins], check=True)
    installed = subprocess.check_output([pip, "freeze", "--exclude=kvrelay"], text=True)
    print(f"At the {versions} versions:", *installed.split(), flush=True)


def wheel_of(source: str, folder: Path) -> Path:
    if source.endswith(".whl"):
        return Path(source).resolve()
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}"]
    subprocess.run([*build, source], check=True)
    return next(folder.glob("*.whl"))


def check(wheel: Path, versions: str) -> None:
    # Outside the checkout, so that a file or a dependency that the wheel lacks is missed.
    with tempfile.TemporaryDirectory() as folder:
        environment = Path(folder, "venv")
        install(wheel, versions, environment)
        for script in SCRIPTS[versions]:
            command = [environment / "bin/python", ROOT / "scripts" / script]
            if subprocess.run(command, cwd=folder).returncode:
                sys.exit(f"{script} fails at the {versions} versions of kvrelay's dependencies.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a wheel, or a URL such as git+file:///path/to/clone")
    parser.add_argument("--versions", nargs="+", choices=SCRIPTS, default=[*SCRIPTS])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KVRELAY_CACHE_DIR"] = f"{scratch}/packed"  # and not the user's
        wheel = wheel_of(args.source, Path(scratch))
        for versions in args.versions:
            check(wheel, versions)


if __name__ == "__main__":
    main()
