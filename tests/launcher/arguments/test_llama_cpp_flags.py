"""Hints for a command that was written for llama.cpp or Ollama."""

import dataclasses
import re
import shlex

import pytest

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from launcher.arguments import llama_cpp_flags
from launcher.arguments.flag_names import FlagNames
from launcher.settings import ServeSettings
from tests.launcher.arguments.parsing import refusal

NAMES = FlagNames(dataclasses.fields(ServeSettings))


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("m --ctx-size 8192", "Use --max-model-len"),
        ("m -c 8192", "Use --max-model-len"),
        ("m --num_ctx 8192", "Use --max-model-len"),
        ("m -C 0xff", "Use --cpus"),
        ("m -ngl -1", "Use --device"),
        ("m -n 128", "send max_tokens"),
        ("m --no-mmap", "Leave it out"),
        ("-m model.gguf", "Give the file as MODEL"),
        ("-hf owner/repo:Q4_K_M", "Give it as MODEL"),
        ("--jinja m", "always on"),
    ],
)
def test_a_flag_gets_its_counterpart(line, hint):
    output = refusal(ServeSettings, *shlex.split(line))
    assert hint in output and "Did you mean" not in output


def test_a_whole_command_is_explained_at_once():
    output = refusal(ServeSettings, *shlex.split("-m a.gguf -c 4096 -np 4 -t 8 -fa on --port 8080"))
    assert re.findall(r"(\S+) is a flag of llama.cpp", output) == ["-m", "-c", "-np", "-t", "-fa"]


def test_every_hint_can_be_reached_and_names_flags_that_exist():
    table = llama_cpp_flags._BY_NAME
    assert [name for name in table if NAMES.knows(NAMES.name_of(name))] == []
    advised = re.findall(r"--([a-z-]+)", " ".join(table.values()))
    assert {name for name in advised if not NAMES.knows(name)} == set()


def test_an_ollama_name_says_where_its_file_is():
    with pytest.raises(SetupError, match=r"ollama show --modelfile llama3\.2:1b") as refused:
        Checkpoint.find("llama3.2:1b", weights=True)
    assert "HF_TOKEN" not in str(refused.value)
