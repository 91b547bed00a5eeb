"""Generate kvrelay/v1 from protos/. With --check, only say whether the stubs are current."""

import filecmp
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate(output: Path) -> None:
    plugins = Path(sysconfig.get_path("scripts"))
    command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={ROOT / 'protos'}"]
    command += [f"--plugin={plugins / f'protoc-gen-{name}'}" for name in ("mypy", "mypy_grpc")]
    command += [f"--{name}_out={output}" for name in ("python", "grpc_python")]
    command += [f"--{name}_out=quiet:{output}" for name in ("mypy", "mypy_grpc")]
    subprocess.run([*command, *sorted((ROOT / "protos").rglob("*.proto"))], check=True)


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        fresh, committed = Path(folder, "kvrelay/v1"), ROOT / "kvrelay/v1"
        names = {path.name for side in (fresh, committed) for path in side.glob("*_pb2*")}
        _, changed, missing = filecmp.cmpfiles(fresh, committed, names, shallow=False)
    if changed or missing:
        sys.exit(f"Stale stubs, run `make stubs`: {', '.join(sorted(changed + missing))}")


if __name__ == "__main__":
    check() if sys.argv[1:] == ["--check"] else generate(ROOT)
