"""Runs a target under atheris: python -m tests.fuzz TARGET [libFuzzer's flags].

It runs for ten minutes, or until a fault, whose input it saves in build/fuzz/TARGET. The corpus
stays there too, so a later run goes on from it. To replay an input, give its path after TARGET.
"""

import importlib
import sys
from pathlib import Path

import atheris

from tests.fuzz import TARGETS

DEFAULTS = ["-max_total_time=600", "-timeout=20", "-max_len=4096", "-print_final_stats=1"]


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTARGET is one of {', '.join(TARGETS)}.")
    name, *arguments = sys.argv[1:]
    with atheris.instrument_imports(include=["kvrelay", "engine", "router", "launcher"]):
        target = importlib.import_module(f"tests.fuzz.{name}")

    folder = Path("build/fuzz", name)
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{index}").write_bytes(seed)
    words = folder / "words"
    words.write_text("".join(f'"{_escaped(word)}"\n' for word in target.WORDS))

    flags = [*DEFAULTS, f"-dict={words}", f"-artifact_prefix={folder}/", *arguments]
    replays = any(not argument.startswith("-") for argument in arguments)
    atheris.Setup([sys.argv[0], *flags, *([] if replays else [str(corpus)])], target.check)
    atheris.Fuzz()


def _escaped(word):
    return "".join(f"\\x{byte:02x}" for byte in word.encode())


if __name__ == "__main__":
    main()
