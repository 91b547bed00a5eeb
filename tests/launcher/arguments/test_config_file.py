import dataclasses
import json
import re

import pytest

from decode_node.settings import DecodeSettings
from launcher.arguments import config_file
from launcher.arguments.flag_names import FlagNames
from launcher.arguments.flags import as_arguments, as_variables
from launcher.settings import ServeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings
from tests.launcher.arguments.parsing import invoke, parse, refusal
from tests.support.paths import ROOT

SAMPLE = """\
model: m  # caf\u00e9
max-model-len: 32k
port: 9000
revision: 0123456
dtype: half
enable-prefix-caching: false
tensor-parallel-size: 1
api-key:
  - k1
  - 12345
"""
COMMON = {"model": "m", "max_model_len": 32_000, "port": 9000, "revision": "0123456"}
NODE = {"dtype": "float16", "enable_prefix_caching": False}
ROUTER = {"api_key": ("k1", "12345")}


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "a.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace(": ", ":\t").replace("\n", "\t\n"),
        SAMPLE.replace("max-model-len", "max_model_len").replace("port", "--port"),
        SAMPLE.replace("9000", "'9000'").replace("false", '"False"'),
        SAMPLE.replace("enable-prefix-caching: false", "no-enable-prefix-caching: yes"),
        f"---\nversion: 1\nenable-lora: true\nlora-modules: []\nchat-template:\n{SAMPLE}...\n",
        json.dumps(COMMON | NODE | ROUTER),
    ],
    ids=["bom", "utf-16", "cr", "tabs", "names", "quotes", "negated", "extras", "json"],
)
def test_files_as_people_save_them(save, content):
    expected = ServeSettings(**COMMON, **NODE, **ROUTER)
    assert parse(ServeSettings, "--config", save(content)) == expected


def test_one_file_serves_all_roles(save):
    path = save(SAMPLE + "decode: [a:1, b:2]")
    router = RouterSettings(**COMMON, **ROUTER, decode=("a:1", "b:2"))
    assert parse(RouterSettings, KVRELAY_CONFIG=path) == router
    for role in (PrefillSettings, DecodeSettings):
        assert parse(role, KVRELAY_CONFIG=path) == role(**COMMON, **NODE)


@pytest.mark.parametrize("content", ["", "\ufeff", "# nothing\n", "---\n"])
def test_an_empty_file_sets_nothing(save, content):
    assert parse(ServeSettings, "m", "--config", save(content)) == ServeSettings(model="m")


def test_flags_win_over_variables_and_those_over_the_file(save):
    path = save(SAMPLE + "pipeline-parallel-size: 4")
    line = ["--config", path, "other", "--port=1", "--api-key", "k", "-pp", "1"]
    variables = {"KVRELAY_PORT": "2", "KVRELAY_REVISION": "r", "KVRELAY_CONFIG": "unread"}
    assert parse(RouterSettings, *line, **variables) == RouterSettings(
        model="other", port=1, revision="r", max_model_len=32_000, api_key=("k",)
    )


def test_a_word_that_may_be_the_model_is_not_guessed_at(save):
    config = ["--config", save(SAMPLE)]
    assert parse(RouterSettings, *config, "--decode", "a:1", "b:2").decode == ("a:1", "b:2")
    for flag in ("--api-key", "--swap-space"):
        assert "Put MODEL first" in refusal(RouterSettings, *config, flag, "4", "other")


def test_a_child_does_not_read_the_file_again(save):
    settings = RouterSettings(model="m")
    inherited = {"KVRELAY_CONFIG": save(SAMPLE)} | as_variables(settings)
    assert parse(RouterSettings, *as_arguments(settings), **inherited) == settings


def test_a_map_becomes_json(save):
    path = save("hf_overrides:\n  a: {theta: 1e6, on: no, b: 'false', c: [x, '2', ~]}\n")
    (given,) = config_file.read(path, FlagNames(dataclasses.fields(ServeSettings)))
    expected = {"a": {"theta": 1e6, "on": False, "b": False, "c": ["x", 2, None]}}
    assert (given.name, json.loads(given.single())) == ("hf-overrides", expected)


def test_an_ignored_key_is_named_with_its_line(save):
    settings, output = invoke(ServeSettings, "--config", save("model: m\nswap_space: 4"))
    assert settings and "a.yaml, line 2: swap_space is ignored" in output


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ("max_modle_len: 1", "max_modle_len is not a setting .* mean max-model-len"),
        ("local-nodes: 2", "local-nodes is not a setting"),
        ("max_num_seqs: 2", "max_num_seqs is also set on line 1"),
        ("hf-overrides: {a: 1, a: 2}", "set twice"),
        ("hf-overrides: &a {b: *a}", "contains itself"),
        ("port: many", "Invalid value for 'port'"),
        ("port: [1, 2]", "takes one value"),
        ("enable-prefix-caching: maybe", "true or false"),
        ("enable-prompt-adapter: true", "refused: the only adapters"),
        ("config: b.yaml", "cannot be set in a file"),
        ("version: 2\n[a]: b", "format version 2, .* Upgrade"),
        ("version: new", "the file's format"),
        ("\tport: 1", "not tabs"),
        ("---\nport: 1", "not valid YAML"),
        ("revision: caf\udce9\n", "UTF-8"),
        ("api-key:", "needs a value"),
        ("api-key: []", "needs a value"),
        ("mesh-token:", "needs a value"),
        ("api-key: ''", "visible ASCII"),
        ("api-key: ${KEY}", "placeholder.* KVRELAY_API_KEY"),
        ("api-key: s3cret x", "no space"),
        ("api-key: 's3cret\nport: 1", "not valid YAML"),
        ("api-key:s3cret\nport: 1", "not valid YAML"),
        ("api-key=s3cret: 1", "expected a name"),
        ("api-key: *s3cret", "quote a value"),
        ("api-key: !s3cret", "quote a value"),
        ("api_kye: s3cret", "mean api-key"),
        ("hf-overrides: {api_key: s3cret}", "api_key must not be indented"),
        ("hf-token: s3cret", "HF_TOKEN"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_no_secret(save, second_line, message):
    path = save(f"max-num-seqs: '1'\n{second_line}".encode(errors="surrogateescape"))
    output = refusal(ServeSettings, "m", "--config", path)
    assert re.search(f"a.yaml, line 2: .*{message}", output), output
    assert "s3cret" not in output


def test_what_is_no_config_file_is_refused(save):
    assert "No such file" in refusal(ServeSettings, "m", "--config", "absent.yaml")
    assert "Cannot read" in refusal(ServeSettings, "m", "--config=")
    assert "one file" in refusal(ServeSettings, "m", "--config=a", "--config=b")
    assert "line 1: expected lines" in refusal(ServeSettings, "m", "--config", save("--port 1"))


def test_the_example_in_the_docs_works(save):
    page = (ROOT / "docs/settings.md").read_text()
    example = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    assert parse(ServeSettings, "--config", save(example)).max_model_len == 8000


def test_a_file_in_the_home_of_no_user_is_refused():
    assert "no such user" in refusal(ServeSettings, "m", "--config=~no-such-user/a.yaml")
