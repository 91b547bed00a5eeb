import dataclasses
import re
import tomllib

import pytest
import typer
from typer.testing import CliRunner

from decode_node.settings import DecodeSettings
from kvrelay.internal.host.cpus import CpuList
from launcher import cli
from launcher.arguments.flags import as_arguments, as_variables
from launcher.settings import ServeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings
from tests.launcher.arguments.parsing import parse
from tests.support.paths import ROOT


def offered_flags():
    """Each flag that --help shows, with the commands that take it."""
    flags = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        for option in command.params:
            if option.opts[0].startswith("--") and not (command.hidden or option.hidden):
                flags.setdefault(option.opts[0], set()).add(name)
    return flags


@pytest.mark.parametrize("role", [PrefillSettings, DecodeSettings, RouterSettings, ServeSettings])
def test_no_flags_give_the_defaults(role):
    assert parse(role, "m") == role(model="m")


def test_variables_fill_in_and_flags_win():
    settings = parse(
        DecodeSettings,
        "--port=1",
        KVRELAY_MODEL="m",
        KVRELAY_PORT="2",
        KVRELAY_MAX_MODEL_LEN="2K",
        KVRELAY_CPUS="0-2",
    )
    assert settings == DecodeSettings(model="m", port=1, max_model_len=2048, cpus=(0, 1, 2))


@pytest.mark.parametrize("variable", ["a:1,b:2", "a:1 b:2", "a:1, b:2"])
def test_a_repeated_flag_is_a_list_in_its_variable(variable):
    assert parse(RouterSettings, "m", KVRELAY_DECODE=variable).decode == ("a:1", "b:2")


@pytest.mark.parametrize(
    "settings",
    [
        RouterSettings(model="a b", decode=("a:1", "[::1]:2"), served_model_name=("--a b", "c")),
        RouterSettings(model="m", ttft_slo=0.25, policy="round-robin"),
        DecodeSettings(
            model="m",
            port=0,
            quantization="int4",
            kv_cache_memory_bytes=12_345_678_901,
            cpus=CpuList((0, 1, 5)),
            pin_threads=False,
            enable_prefix_caching=False,
            advertise_address="[::1]",
        ),
    ],
)
def test_settings_survive_the_way_to_a_child(settings):
    assert parse(type(settings), *as_arguments(settings)) == settings


def test_secrets_reach_a_child_by_variables_and_are_never_printed():
    settings = RouterSettings(model="m", api_key=("key-1", "key-2"), mesh_token="key-3")
    assert parse(RouterSettings, *as_arguments(settings), **as_variables(settings)) == settings
    refused = CliRunner().invoke(cli.app, ["router", "m", "--api-key=key-1 key-2"]).stderr
    assert "no space" in refused
    refused += CliRunner().invoke(cli.app, ["router", "m", "--mesh-token", "key-1", "key-2"]).stderr
    assert "extra argument" in refused
    assert "key-" not in f"{as_arguments(settings)} {settings} {refused}"


@pytest.mark.parametrize(
    "text", ['["https://a.test", "http://[::1]"]', "https://a.test/,http://[::1]"]
)
def test_origins_may_be_spelt_as_for_vllm(text):
    origins = parse(RouterSettings, "m", f"--allowed-origins={text}").allowed_origins
    assert origins == ("https://a.test", "http://[::1]")


def test_serve_takes_every_roles_flags_but_those_that_join_them():
    roles = {"prefill", "decode", "router"}
    not_for_serve = {flag for flag, commands in offered_flags().items() if commands <= roles}
    own = {flag[2:] for flag in not_for_serve if not flag.startswith("--mesh-")}
    joining = {"prefill", "decode", "advertise-address", "insecure", "claims-dir"}
    assert own == joining | {"metrics-port", "node-metrics"}
    assert CliRunner().invoke(cli.app, ["serve", "m", "--local-nodes=2"]).exit_code == 2


def test_serve_has_the_routers_ports_and_every_other_default_of_a_role():
    settings = ServeSettings(model="m")
    assert settings.for_role(RouterSettings) == RouterSettings(model="m")
    for role in (PrefillSettings, DecodeSettings):
        assert settings.for_role(role) == dataclasses.replace(role(model="m"), port=8000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve", "MODEL"),
        ("serve m --decode-nodes 0", "'--decode-nodes'"),
        ("serve m --port 65536", "'--port'"),
        ("decode m --dtype int3", "'--dtype'"),
        ("prefill m --cpus 3-1", "such as 0-3,8, not '3-1'"),
        ("prefill m --max-model-len lots", "expected a positive number"),
        ("router m --decode localhost", "expected HOST:PORT"),
        ("router m --ttft-slo soon", "such as 2, 2.5s or 500ms"),
        ("router m --ttft-slo 0", "positive time"),
        ("router m --api-key=", "'--api-key'"),
        ("router m --allowed-origins a.test", "such as https://"),
        ("decode m --drain-timeout -1", "expected a time"),
        ("prefill m --advertise-address 0.0.0.0", "that others can reach"),
    ],
)
def test_a_bad_flag_is_named(arguments, message):
    result = CliRunner().invoke(cli.app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 2
    assert message in result.stderr.splitlines()[-1]


def test_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"kvrelay {version}\n"


def test_the_docs_list_every_flag_under_the_commands_that_take_it():
    documented = {}
    for section in (ROOT / "docs/settings.md").read_text().split("\n#"):
        commands = set(re.findall(r"`(\w+)`", section.partition("\n")[0]))
        for flag in re.findall(r"^\| `(--[\w-]+)`", section, re.MULTILINE):
            documented.setdefault(flag, set()).update(commands)
    assert documented == offered_flags()
