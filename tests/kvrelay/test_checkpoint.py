"""Finding a model's files, and what is said when they are not right."""

import json
import socket
import time

import numpy as np
import pytest
from huggingface_hub import HfApi, close_session, constants
from safetensors.numpy import save

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.weight_files import checked_weight_paths
from kvrelay.internal.errors import SetupError
from tests.support.mock_hub import TOKEN, MockHub

WEIGHTS = save({"w": np.ones(100, np.float32)})
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
SMALL = {"config.json": b"{}", "tokenizer.json": b"{}"}
WHOLE = SMALL | {"model.safetensors": WEIGHTS}


def sharded(*names):
    index = json.dumps({"weight_map": {f"w{i}": name for i, name in enumerate(names)}}).encode()
    return {"model.safetensors.index.json": index} | dict.fromkeys(names, WEIGHTS)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The library reads its variables when it is imported."""
    hub, connect = MockHub(), socket.create_connection

    def to_the_mock_only(address, *args, **options):
        if address != hub.server_address:
            pytest.fail(f"The library went past the mock, to {address}")
        return connect(address, *args, **options)

    close_session()  # a connection that an earlier test left open would get past the guard
    monkeypatch.setattr(socket, "create_connection", to_the_mock_only)
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    yield hub
    hub.stop()


@pytest.fixture(params=["folder", "hub"])
def publish(request, tmp_path):
    """Gives MODEL for some files."""

    def publish(files):
        if request.param == "hub":
            request.getfixturevalue("hub").repos["org/model"] = files
            return "org/model"
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        return str(tmp_path)

    return publish


def start(model, revision=None):
    """What a node reads before any tensor."""
    checkpoint = Checkpoint.find(model, revision, weights=True)
    checkpoint.config_digest()
    paths = checked_weight_paths(checkpoint)
    checkpoint.tokenizer_digest()
    return paths


def test_the_library_reaches_no_server_but_the_mock(hub, monkeypatch):
    other = MockHub()
    monkeypatch.setattr(constants, "ENDPOINT", other.url)
    with pytest.raises(pytest.fail.Exception, match="went past the mock"):
        start("org/model")
    other.stop()


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"m-Q4_K_M.gguf": b"GGUF"}, "holds GGUF files. Name one"),
        ({"config.json": b"{}", "m.gguf": b"GGUF"}, "holds GGUF files. Name one"),
        (SMALL | {"pytorch_model.bin": b"PK"}, "only pickled weights.*save_pretrained"),
        ({"params.json": b"{}", "consolidated.safetensors": WEIGHTS}, "Hugging Face version"),
        (
            {"adapter_config.json": b"{}", "adapter_model.safetensors": WEIGHTS},
            "adapter.*--lora-modules",
        ),
        ({"README.md": b"Hello"}, "has no config.json"),
        (SMALL, "model.safetensors is missing.*Download"),
        ({"config.json": b"{}", "model.safetensors": WEIGHTS}, "no tokenizer.json. Copy it"),
        (WHOLE | {"model.safetensors": POINTER}, "model.safetensors is a Git LFS.*git lfs pull"),
        (WHOLE | {"tokenizer.json": POINTER}, "tokenizer.json is a Git LFS.*git lfs pull"),
        (WHOLE | {"model.safetensors": WEIGHTS[:-8]}, "cut off, at 464 of 472 bytes. Download"),
        (WHOLE | {"model.safetensors": WEIGHTS[:20]}, "cut off.*no whole header. Download"),
        (SMALL | sharded("a", "b") | {"b": b""}, "/b is cut off"),
        (
            SMALL | sharded("a.safetensors") | {"model.safetensors.index.json": b"[]"},
            "does not hold a JSON object",
        ),
        (
            SMALL | {k: v for k, v in sharded("a", "b", "c").items() if k != "b"},
            r"/b is missing \(1 of the 3 files.*Download",
        ),
    ],
)
def test_wrong_files_get_their_cause_and_remedy(publish, files, complaint):
    with pytest.raises(SetupError, match=complaint):
        start(publish(files))


@pytest.mark.parametrize(
    ("wanted", "spare"),
    [
        # Mistral
        (sharded("model-1.safetensors", "model-2.safetensors"), ["consolidated.safetensors"]),
        # Llama 3
        ({"model.safetensors": WEIGHTS}, ["original/consolidated.00.pth", "pytorch_model.bin"]),
        # Gemma 3, and shards left from an earlier upload
        (sharded("w-1.safetensors") | {"chat_template.json": b"{}"}, ["model-9.safetensors"]),
        # AutoGPTQ
        ({"gptq_model-4bit--1g.safetensors": WEIGHTS, "quantize_config.json": b"{}"}, ["m.gguf"]),
    ],
)
def test_only_what_is_needed_is_downloaded(hub, wanted, spare):
    hub.repos["org/model"] = SMALL | wanted | dict.fromkeys(spare, b"spare")
    names = Checkpoint.find("org/model", weights=False).file_names()
    assert set(names) == {name for name in SMALL | wanted if "safetensors" not in name}
    paths = start("org/model")
    assert {path.name for path in paths[0].parent.iterdir()} == set(SMALL | wanted)


def test_an_index_of_shards_that_were_never_there_gives_way_to_the_one_file(publish):
    files = WHOLE | sharded("a", "b")
    del files["a"], files["b"]
    assert [path.name for path in start(publish(files))] == ["model.safetensors"]


def test_the_config_is_checked_before_weights_are_downloaded_and_only_then(hub):
    hub.repos["org/model"] = WHOLE

    def refuse(config):
        raise SetupError(f"No use for {config}")

    with pytest.raises(SetupError, match=r"No use for .*max_seq_len"):
        Checkpoint.find("org/model", weights=True, overrides='{"max_seq_len": 9}', check=refuse)
    assert set(Checkpoint.find("org/model", weights=False).file_names()) == set(SMALL)
    start("org/model")
    Checkpoint.find("org/model", weights=True, check=refuse)


def test_a_gated_model_needs_a_token_with_access(hub, monkeypatch):
    hub.repos["gated/model"] = WHOLE
    with pytest.raises(SetupError, match=r"gated, and no token is set. Accept.*set HF_TOKEN"):
        start("gated/model")
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(SetupError, match=r"gated, and the token has no access. Accept"):
        start("gated/model")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert start("gated/model")[0].read_bytes() == WEIGHTS


def test_an_unknown_name_or_revision_is_named(hub):
    hub.repos["org/model"] = WHOLE
    with pytest.raises(SetupError, match="neither a folder nor a Hugging Face id"):
        start("org/other")
    with pytest.raises(SetupError, match="has no revision v9"):
        start("org/model", "v9")


def test_without_a_network_only_a_cached_model_starts(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the library backs off for over 20 s
    hub.repos |= {"org/cached": SMALL | sharded("a", "b"), "org/routed": WHOLE, "org/new": WHOLE}
    paths = start("org/cached")
    Checkpoint.find("org/routed", weights=False)
    hub.stop()
    assert start("org/cached") == paths
    for model in ("org/new", "org/routed"):
        with pytest.raises(SetupError, match=f"Cannot download {model}.*network, or give a folder"):
            start(model)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start("org/cached") == paths
    with pytest.raises(SetupError, match=r"HF_HUB_OFFLINE is set. Unset it"):
        start("org/new")


@pytest.mark.parametrize("fault", ["silent", 200, 403, 500, "proxy"])
def test_a_cached_model_starts_whatever_is_wrong_with_the_hub(hub, monkeypatch, caplog, fault):
    hub.repos |= {"org/cached": SMALL | sharded("a", "b"), "org/new": WHOLE}
    paths = start("org/cached")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.fault = 403 if fault == "proxy" else fault
    if fault == "proxy":
        monkeypatch.setattr(constants, "ENDPOINT", hub.url.replace("http", "https"))
        monkeypatch.setenv("https_proxy", hub.url)
        monkeypatch.setenv("no_proxy", "")
        close_session()
    assert start("org/cached") == paths
    assert "Using the cached org/cached, since the Hub failed" in caplog.text
    with pytest.raises(SetupError, match=r"Cannot download org/new.*network, or give a folder"):
        start("org/new")
    close_session()


def test_a_cached_model_that_is_up_to_date_costs_only_the_bounded_look_up(hub, monkeypatch):
    hub.repos["org/model"] = WHOLE
    paths = start("org/model")
    monkeypatch.setattr(HfApi, "repo_info", lambda *_, **__: pytest.fail("It has no timeout"))
    assert start("org/model") == paths


def test_only_a_download_draws_progress_bars(hub, capfd):
    hub.repos["org/model"] = SMALL | sharded("a", "b") | {"README.md": b"Unwanted"}
    start("org/model")
    assert "Fetching" in capfd.readouterr().err
    start("org/model")
    Checkpoint.find("org/model", weights=False)
    assert not capfd.readouterr().err


def test_a_path_in_nobodys_home_is_named():
    with pytest.raises(SetupError, match="~no-such-user/model begins with a home folder"):
        Checkpoint.find("~no-such-user/model", weights=False)
