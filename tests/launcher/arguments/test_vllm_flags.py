import dataclasses
import json
import shlex

import pytest

from launcher.arguments import command_line
from launcher.arguments.flag_names import FlagNames
from launcher.arguments.raw_setting import by_name
from launcher.arguments.vllm_flags import RENAMED, VALUES, VERDICTS
from launcher.settings import ServeSettings
from router.settings import RouterSettings
from tests.launcher.arguments.parsing import invoke, parse, refusal

NAMES = FlagNames(dataclasses.fields(ServeSettings))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m --max_model_len=32k", {"max_model_len": 32_000}),
        ("-tp 1 -pp=1 -dp 1 --enable-auto-tool-choice m", {}),
        ("--enable-auto-tool-choice m --enable-lora --no-trust_remote_code", {}),
        ("m -q int8 --dtype half", {"quantization": "int8", "dtype": "float16"}),
        ("m --dtype float --load-format safetensors", {"dtype": "float32"}),
        ("m --max-model-len -1 -q None", {}),
        ("m --no-enable_prefix_caching", {"enable_prefix_caching": False}),
        ("m --enable-prefix-caching False", {"enable_prefix_caching": False}),
        ("m --api-key a b --api-key=c --port 1", {"api_key": ("a", "b", "c"), "port": 1}),
        ("--api-key -a m", {"api_key": ("-a",)}),
        ("m --api-key a ' ' '--port 1'", {"api_key": ("a",), "port": 1}),
        ("m --port 1 --port 2 --log-level INFO", {"port": 2}),
        ("m --kv-cache-memory 4G", {"kv_cache_memory_bytes": 4 << 30}),
        ("m --tokenizer m --tokenizer-revision main --seed 0 --runner pooling", {}),
        ("m --structured-outputs-config.backend xgrammar --allowed-methods '[\"*\"]'", {}),
    ],
)
def test_a_pasted_line_is_honoured_in_silence(line, expected):
    assert parse(ServeSettings, *shlex.split(line)) == ServeSettings(model="m", **expected)


def test_auto_wins_over_a_variable():
    settings = parse(ServeSettings, "m", "--max-model-len", "auto", KVRELAY_MAX_MODEL_LEN="9")
    assert settings.max_model_len is None


@pytest.mark.parametrize(
    "flag",
    [
        "--trust-remote-code",
        "--swap_space 16",
        "-O3",
        "-cc.mode=3",
        "--cudagraph-capture-sizes 1 2 4",
        "--limit-mm-per-prompt '{\"image\": 0}'",
        "--no-enable-chunked-prefill",
        "-q moe_wna16",
    ],
)
def test_a_flag_that_only_tunes_vllm_is_ignored_with_one_warning(flag):
    settings, output = invoke(ServeSettings, "m", *shlex.split(flag), "--port", "1")
    assert settings == ServeSettings(model="m", port=1)
    (warning,) = output.splitlines()
    assert f"warning: {flag[:2]}" in warning and " is ignored: " in warning


def test_a_warning_follows_the_log_format():
    _, output = invoke(ServeSettings, "m", "--trust-remote-code", "--log-format=json")
    assert json.loads(output)["message"].startswith("--trust-remote-code is ignored")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -pp 2", "-pp is refused: a model is not split"),
        ("m --prompt-adapters a=b c=d", "--prompt-adapters is refused: the only adapters"),
        ("m --convert embed", "--task overrules"),
        ("m --tokenizer other", "--tokenizer is refused"),
        ("m --revision v2 --tokenizer-revision main", "--tokenizer-revision is refused"),
        ("m --ssl-cert-reqs 2", "--ssl-cert-reqs is refused"),
        ("m --seed 42", "`seed` with each request"),
        ("m -q bitsandbytes", "only int8 and int4"),
        ("m --load-format pt", "safetensors and GGUF only"),
        ("m --structured-outputs-config.disable_any_whitespace true", "change the answers"),
        ("m --max-modle-len 1", "--max-modle-len is not a flag of kvrelay or of vLLM. Did you"),
        ("m --max-modle-len 1", "mean --max-model-len?"),
        ("m --gpu-memory 0.9", "mean --gpu-memory-utilization?"),
        ("m --no-enable-prefix-cache", "mean --no-enable-prefix-caching?"),
        ("m --revision --api-key=k", "--revision needs a value"),
        ("m --api-key --port 1", "--api-key needs a value"),
        ("m --allowed-origins * \u2013api-key k", "mean --api-key?"),
        ("m --model other", "extra argument"),
        ("m -cc 3 -cc.mode 3", "not a JSON object"),
    ],
)
def test_a_refusal_gives_the_reason(line, message):
    assert message in refusal(ServeSettings, *shlex.split(line))


def test_all_refusals_come_at_once():
    output = refusal(ServeSettings, "m", "-dp", "2", "--headless", "--port", "x")
    assert "-dp is" in output and "--headless is" in output and "'--port'" in output


def test_another_roles_flag_is_refused():
    assert "flag of another command" in refusal(RouterSettings, "m", "--dtype", "half")


@pytest.mark.parametrize(
    "line",
    [
        "m --hf-token s3cret",
        "m --api-kye s3cret",
        "m --api-kye=s3cret",
        "m '--api-kye s3cret'",
        "m --api-key k -s3cret",
        "m --api-key=k s3cret",
        "m --api-key 's3cret k'",
    ],
)
def test_a_secret_is_never_echoed(line):
    assert "s3cret" not in refusal(ServeSettings, *shlex.split(line))


def test_vllms_variable_guards_the_server_unless_kvrelay_has_a_key():
    def keys(*arguments, **variables):
        return parse(RouterSettings, "m", *arguments, VLLM_API_KEY="v", **variables).api_key

    assert keys() == keys(KVRELAY_API_KEY="") == ("v",)
    assert keys(KVRELAY_API_KEY="k") == keys("--api-key", "k") == ("k",)
    for variables in ({"VLLM_API_KEY": "a,b"}, {"VLLM_API_KEY": " "}, {"KVRELAY_API_KEY": " "}):
        assert "_API_KEY" in refusal(RouterSettings, "m", **variables)


def test_a_models_name_never_becomes_a_key():
    assert "Put MODEL first" in refusal(RouterSettings, "--api-key", "k", "m", KVRELAY_MODEL="o")
    line = ["--api-key", "k", "m", "--decode", "a:1", "b:2"]
    assert "Put MODEL first" in refusal(RouterSettings, *line)


def test_dotted_keys_build_one_json_value():
    line = """m --spec-method ngram --speculative_config.num_speculative_tokens=3
        -sc '{"a": {"b": 1}}' -sc.a.c False -sc.d+ x,2 -sc.d+=y"""
    given = by_name(command_line.split(shlex.split(line), NAMES).settings)["speculative-config"]
    assert json.loads(given.single()) == {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "a": {"b": 1, "c": False},
        "d": ["x", 2, "y"],
    }


def test_older_flags_become_keys_of_a_json_setting():
    line = """m --rope-scaling '{"rope_type": "linear", "factor": 2}' --rope-theta 1e6"""
    assert json.loads(parse(ServeSettings, *shlex.split(line)).hf_overrides) == {
        "rope_scaling": {"rope_type": "linear", "factor": 2},
        "rope_theta": 1e6,
    }


def test_a_real_setting_wins_over_the_table(monkeypatch):
    monkeypatch.setitem(VERDICTS, "port", VERDICTS["headless"])
    monkeypatch.setitem(RENAMED, "port", "headless")
    monkeypatch.setitem(VALUES, "port", {".*": "2"})
    assert parse(ServeSettings, "m", "--port", "1").port == 1


def test_every_other_name_leads_to_a_flag():
    assert [name for name in [*RENAMED.values(), *VALUES] if not NAMES.knows(name)] == []
