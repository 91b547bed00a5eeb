"""The bookkeeping of `benchmarks.compare`, with scripted rates in place of engines."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.compare import __main__ as command
from benchmarks.compare.ceilings import Ceilings
from benchmarks.compare.engines import Engines
from benchmarks.lib import report
from benchmarks.lib.contenders import Work

RATES = {"serve": 100.0, "Q4_0": 40.0, "IQ4_XS -rtr": 50.0}
MACHINE = Ceilings(flops=1e11, int8_ops=2e11, read_bytes=1e10)


@pytest.fixture
def compare(tiny_model, tmp_path, monkeypatch):
    """Runs the command, and returns the contender of each turn."""
    turns = []

    def get(self, instance):
        name = instance.contender.variant or instance.contender.engine
        return lambda work: turns.append(name) or RATES[name]

    def run(*flags):
        turns.clear()
        usual = ["table", f"--model={tiny_model}", "--ik-llama-bench", "bench", "{}.gguf"]
        monkeypatch.setattr(sys, "argv", ["compare", *usual, *flags])
        command.main()
        return turns

    monkeypatch.chdir(tmp_path)
    Path("Q4_0.gguf").touch()
    Path("IQ4_XS.gguf").touch()
    monkeypatch.setattr(Engines, "get", get)
    monkeypatch.setattr(Ceilings, "measure", lambda: MACHINE)
    monkeypatch.setattr("benchmarks.lib.turns._SETTLE_SECONDS", 0)
    return run


def test_a_peer_is_judged_by_its_fastest_variant(compare, capsys):
    variants = [
        *("--variant", "int4", "ik_llama.cpp", "Q4_0"),
        *("--variant", "1024", "ik_llama.cpp", "IQ4_XS -rtr"),
    ]
    turns = compare("--only=1024, int4", "--turns", "1024", "2", *variants)
    assert turns == ["serve", "Q4_0", "IQ4_XS -rtr", "serve", "IQ4_XS -rtr"]
    (row,) = report.load("table")
    assert (row["work"], row["kvrelay"], row["ratio"]) == ("prefill 1024, int4", 100, 2)
    assert "| 100 | ik_llama.cpp `IQ4_XS -rtr` 50.0 | 2.00 |" in capsys.readouterr().out


def test_rows_outlast_a_failure_and_can_be_added_to(compare):
    Path("Q8_0.gguf").touch()
    with pytest.raises(KeyError, match="Q8_0"):
        compare("--only=1024")
    assert [row["work"] for row in report.load("table")] == ["prefill 1024, int4"]

    turns = compare("--only=1024, int8", "--without", "int8", "ik_llama.cpp", "--append")
    assert turns == ["serve"] * 3
    assert [row["ratio"] for row in report.load("table")] == [2.5, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only=int3"], "no row matches 'int3'"),
        (["--without", "int4", "olama"], "has the peer 'olama'"),
        (["--turns", "int4", "0"], "at least one turn"),
        (["--only=int8$"], "there is no Q8_0.gguf"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(compare, capsys, flags, message):
    with pytest.raises(SystemExit):
        compare(*flags)
    assert message in capsys.readouterr().err


def test_ceilings_agree_with_a_count_by_hand():
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    layer_weights = 24 * (4 * 2048 * 2048 + 3 * 2048 * 8192)
    attention_flops = 24 * 4 * 2048 * 4096 / 2
    step_bytes = (layer_weights * 4.5 + 49152 * 2048 * 8.5) / 8 + 192 * 24 * 2 * 2048 * 2

    def ceiling(work):
        return MACHINE.tokens_per_second(SimpleNamespace(config=config), work)

    prefill_seconds = 2 * layer_weights / 2e11 + attention_flops / 1e11
    assert ceiling(Work(4096, 0, "int8")) == pytest.approx(1 / prefill_seconds)
    assert ceiling(Work(128, 1, "int4")) == pytest.approx(1e10 / step_bytes)


def test_ceilings_count_windows_and_leave_shared_layers_out_of_a_prefill():
    config = {"model_type": "gemma4_text", "hidden_size": 64, "intermediate_size": 64}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    config |= {"head_dim": 32, "global_head_dim": 64, "sliding_window": 100, "vocab_size": 10}
    config |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    model = SimpleNamespace(config=config | {"num_kv_shared_layers": 2})

    only_attention = Ceilings(flops=1, int8_ops=1e30, read_bytes=1e30)
    pair_flops = 4 * (64 * 100 + 128 * 2048)
    assert 1 / only_attention.tokens_per_second(model, Work(4096, 0, "int8")) == pair_flops

    only_memory = Ceilings(flops=1e30, int8_ops=1e30, read_bytes=1)
    short, long = (1 / only_memory.tokens_per_second(model, Work(n, 1)) for n in (1000, 2000))
    assert long - short == pytest.approx(1000 * 2 * (2 * 64 * 2))  # two layers read keys and values
