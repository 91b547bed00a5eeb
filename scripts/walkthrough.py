"""Runs the commands of docs/walkthrough.md with the kvrelay that is installed beside this Python.

It takes them from the page's `sh` blocks, in order. A command must succeed, and one that ends in
`# prints "TEXT"` must print that. They run in an empty folder, with a copy of examples/.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from installed import ROOT, environment, serving


def read_commands(page: Path) -> list[str]:
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "".join(blocks).replace("\\\n", "").splitlines()


def run(command: str, url: str) -> None:
    print(f"$ {command}", flush=True)
    variables = environment() | {"KVRELAY_URL": url}
    ran = subprocess.run(
        command, shell=True, env=variables, input="", stdout=subprocess.PIPE, text=True
    )
    print(ran.stdout, flush=True)
    if ran.returncode:
        sys.exit(f"It exited with {ran.returncode}.")
    for expected in re.findall(r'# prints "(.*)"', command):
        if expected not in ran.stdout:
            sys.exit(f"It did not print {expected!r}.")


def main() -> None:
    serve, *commands = read_commands(ROOT / "docs/walkthrough.md")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copytree(ROOT / "examples", "examples")
        with serving(shlex.split(serve)) as url:
            for command in commands:
                run(command, url)
    print(f"All {1 + len(commands)} commands of the walkthrough worked.")


if __name__ == "__main__":
    main()
