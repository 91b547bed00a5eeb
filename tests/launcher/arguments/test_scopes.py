"""Several MODELs, and a config file's `models:` and sections by role."""

import re

import pytest

from decode_node.settings import DecodeSettings
from kvrelay.internal.errors import SetupError
from launcher.arguments.configuration import Configuration
from launcher.settings import ServeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings
from tests.launcher.arguments.parsing import invoke, parse, refusal
from tests.support.paths import ROOT

FILE = """\
max-num-seqs: 1
dtype: float32
decode: {max-num-seqs: 2, quantization: int8}
router:
  api-key: [k]
  decode: [a:1]
models:
  - plain
  - {model: own, max-num-seqs: 3, pinned: true, served-model-name: [second, other]}
  - model: own
    served-model-name: third
    max-num-seqs: 3
    decode: {max-num-seqs: 4}
    prefill: {port: 7101}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.yaml").write_text(FILE)
    return tmp_path / "a.yaml"


def configure(*arguments, **variables):
    return parse(Configuration[ServeSettings], *map(str, arguments), **variables)


def each(configuration, role, name):
    return [getattr(model[role], name) for model in configuration.models]


def test_the_narrower_place_in_a_file_wins(path):
    serve = configure("--config", path)
    assert each(serve, "router", "model_name") == ["plain", "second", "third"]
    assert each(serve, "router", "pinned") == [False, True, False]
    assert each(serve, "decode", "max_num_seqs") == [2, 3, 4]
    assert each(serve, "decode", "quantization") == ["int8"] * 3
    assert each(serve, "prefill", "quantization") == [None] * 3
    assert each(serve, "prefill", "dtype") == ["float32"] * 3
    assert serve.shared.api_key == ("k",)


def test_flags_and_variables_win_over_every_place(path):
    serve = configure("--config", path, "--max-num-seqs=9", KVRELAY_QUANTIZATION="int4")
    assert each(serve, "decode", "max_num_seqs") == [9] * 3
    assert each(serve, "decode", "quantization") == ["int4"] * 3


def test_a_node_takes_its_section_and_the_entry_that_model_names(path):
    config = f"--config={path}"
    third = parse(DecodeSettings, "third", config)
    assert (third.model, third.max_num_seqs, third.quantization) == ("own", 4, "int8")
    assert parse(DecodeSettings, config, KVRELAY_MODEL="other").max_num_seqs == 3
    assert parse(DecodeSettings, "unlisted", config).max_num_seqs == 2
    assert parse(PrefillSettings, "third", config).port == 7101
    assert parse(RouterSettings, "plain", config).decode == ("a:1",)
    assert "Give one of them as MODEL" in refusal(DecodeSettings, config)
    assert "use that as MODEL" in refusal(DecodeSettings, "own", config)


def test_several_models_stand_side_by_side_and_are_never_taken_for_keys():
    for line in ("a b --port 1", "--port 1 a b", "a b a", "--port 1 -- a b"):
        assert each(configure(*line.split()), "router", "model") == ["a", "b"]
    for line in ("a --port 1 s3cret", "--api-key=k s3cret a", "--mesh-token k s3cret a"):
        output = refusal(ServeSettings, *line.split())
        assert "extra argument" in output and "s3cret" not in output
    assert "extra argument" in refusal(DecodeSettings, "a", "b")
    assert "MODELs first" in refusal(ServeSettings, "--api-key", "k", "org/chat-1", "org/embed")
    assert parse(ServeSettings, "--api-key", "k", "aB/c+==", "m").api_key == ("k", "aB/c+==")


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ("decode: {quantisation: int8}", "quantisation is not a setting .* mean quantization"),
        ("decode: {max-num-seqs: many}", "Invalid value for 'max-num-seqs'"),
        ("prefill: {max-num-seqs: 2}", "not a setting of `prefill:`. It belongs under `decode:`"),
        ("decode: {api-key: s3cret}", "belongs under `router:`"),
        ("decode: {pinned: true}", "Do not indent it"),
        ("decode: {revision: v2}", "the same for all roles"),
        ("decode: {dtype: half, dtype: half}", "also set on line 2"),
        ("decode: &a {prefill: *a}", "contains itself"),
        ("router: fast", "is a section"),
        ("models: a", "is a list"),
        ("models: [{pinned: true}]", "model needs a value"),
        ("models: [[a, b]]", "model takes one value"),
        ("models: [{model: a, api-key: s3cret}]", "the same for all models"),
        ("models: [{model: a, router: {port: 1}}]", "the same for all models"),
        ("models: [{model: a, models: [b]}]", "must not be indented"),
        ("model: a\nmodels: [b]", "cannot stand beside `models:`"),
        ("modles: [a]", "mean model"),
    ],
)
def test_a_mistake_is_named_with_its_line(path, second_line, message):
    path.write_text(f"port: 1\n{second_line}\n")
    output = refusal(ServeSettings, "a", f"--config={path}")
    assert re.search(f"a.yaml, line 2: .*{message}", output), output
    assert "s3cret" not in output


def test_a_section_may_be_empty_or_stand_beside_the_addresses(path):
    path.write_text("router:\nprefill:\nmodels:\ndecode: [a:1]\ndecode: {port: 5}\n")
    assert parse(RouterSettings, "m", f"--config={path}").decode == ("a:1",)
    assert parse(DecodeSettings, "m", f"--config={path}").port == 5


def test_a_warning_comes_once_for_all_models_and_roles(path):
    path.write_text("swap-space: 4\nmodels: [a, b]\n")
    assert invoke(ServeSettings, f"--config={path}")[1].count("is ignored") == 1


def test_the_file_can_be_read_again(path):
    serve = configure("--config", path, "--port=1")
    path.write_text("port: 2\nmodels: [new]\n")
    again = serve.read_again()
    assert (each(again, "router", "model"), again.shared.port) == (["new"], 1)
    for content, message in [("models: [a]\ndtype: x", "line 2"), ("", "names no model")]:
        path.write_text(content)
        with pytest.raises(SetupError, match=message):
            serve.read_again()


@pytest.mark.parametrize("page", ["settings.md", "several-models.md"])
def test_the_examples_in_the_docs_work(path, page):
    for example in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        path.write_text(example)
        assert configure("--config", path).models
