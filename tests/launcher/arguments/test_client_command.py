"""What a client makes of its loose words, and of a server's config file."""

import shlex
import socket

import pytest

from launcher.arguments.client_command import ClientCommand
from launcher.clients.settings import BenchSettings, ChatSettings, DocumentSettings, StatusSettings
from tests.launcher.arguments.parsing import parse, refusal


@pytest.fixture(autouse=True)
def one_host_and_three_files(monkeypatch, tmp_path):
    def look_up(host, port):
        if host != "xeon":
            raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt", "my notes.txt"):
        (tmp_path / name).touch()


def client(kind, line, **variables):
    return parse(kind, *shlex.split(line), command_class=ClientCommand, **variables)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("'Why so?'", {"question": "Why so?"}),
        ("hello", {"question": "hello"}),
        ("xeon", {"url": "http://xeon"}),
        ("xeon:80 hello", {"url": "http://xeon:80", "question": "hello"}),
        ("'What is http://a.test?'", {"question": "What is http://a.test?"}),
        ("-- '-5 + 3?'", {"question": "-5 + 3?"}),
        ("--file a.txt --file b.txt", {"file": ("a.txt", "b.txt")}),
        ("--file=a.txt b.txt Summarise.", {"file": ("a.txt", "b.txt"), "question": "Summarise."}),
        ("--file a.txt xeon:80", {"file": ("a.txt",), "url": "http://xeon:80"}),
        ("--file a.txt typo.md Why?", {"file": ("a.txt", "typo.md"), "question": "Why?"}),
        ("--file a.txt xeon.test", {"file": ("a.txt",), "url": "http://xeon.test"}),
        ("--file a.txt 'Explain a.py'", {"file": ("a.txt",), "question": "Explain a.py"}),
        ("--system -x --model m", {"system": "-x", "served_model_name": "m"}),
    ],
)
def test_chat_tells_a_question_from_a_url_and_a_file(line, expected):
    assert client(ChatSettings, line) == ChatSettings(**expected)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("Why is it", "quote the question"),
        ("Explain http://a.test", "Put any URL first"),
        ("notes.md Why?", "Put --file before it"),
        ("./ Why?", "Put --file before it"),
        ("http://a:b", "expected a URL"),
        ("Why? --file", "requires an argument"),
        ("--encoding base64", "expected an encoding"),
        ("--config absent.yaml", "Cannot read the config file"),
    ],
)
def test_a_wrong_line_is_explained(line, complaint):
    assert complaint in refusal(ChatSettings, *line.split(), command_class=ClientCommand)


def test_the_variable_may_name_one_file_with_spaces_or_several_without():
    assert client(ChatSettings, "", KVRELAY_FILE="my notes.txt").file == ("my notes.txt",)
    assert client(DocumentSettings, "", KVRELAY_FILE="a.txt b.txt").file == ("a.txt", "b.txt")


def test_the_servers_model_variable_is_not_the_name_to_ask_for():
    assert client(BenchSettings, "--no-ignore-eos", KVRELAY_MODEL="./m").served_model_name is None


def test_a_config_file_gives_the_routers_address_and_keys(tmp_path):
    lines = "host: 0.0.0.0", "port: 1", "api-key: [k1, k2]", "router: {port: 9000}", "model: m"
    (tmp_path / "mesh.yaml").write_text("\n".join(lines))
    (tmp_path / "tls.yaml").write_text("host: '::'\nssl-certfile: a.pem")

    def server(line, **variables):
        settings = client(StatusSettings, line, **variables)
        return settings.url, settings.api_key

    assert server("--config mesh.yaml") == ("http://127.0.0.1:9000", ("k1", "k2"))
    assert server("--config tls.yaml", KVRELAY_PORT="7") == ("https://[::1]:7", ())
    assert server("xeon:1 --config mesh.yaml") == ("http://xeon:1", ("k1", "k2"))
    assert server("--api-key k", KVRELAY_CONFIG="mesh.yaml") == ("http://127.0.0.1:9000", ("k",))
    assert server("xeon:1", KVRELAY_CONFIG="mesh.yaml") == ("http://xeon:1", ())
