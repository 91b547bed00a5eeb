"""Who may take part in a mesh: real nodes and a real router, in one process."""

import asyncio
import dataclasses
from contextlib import AsyncExitStack

import grpc
import httpx
import pytest
import trustme

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.membership import CERTIFICATE_NAME, Membership, check_listening
from kvrelay.v1.node_pb2 import WatchRequest
from kvrelay.v1.node_pb2_grpc import NodeStub
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from router.lineup import Listing
from router.model.served_model import Model
from router.server import serving
from router.settings import RouterSettings
from tests.support.certificates import issue, self_issued
from tests.support.models.checkpoints import save_quick_llama
from tests.support.scripted import until

ROLES = {"prefill": (PrefillNode, PrefillSettings), "decode": (DecodeNode, DecodeSettings)}


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_node(stack, quick_model, tmp_path):
    async def start(role, model=quick_model, **settings):
        loading = {"cache_dir": str(tmp_path), "max_model_len": 128, "pin_threads": False}
        loading["load_format"] = settings.get("load_format", "auto")
        engine = load_model(EngineSettings(model=str(model), **loading))
        node_class, settings_class = ROLES[role]
        node = node_class(engine, settings_class(model="", **settings))
        return await stack.enter_async_context(node.serving("127.0.0.1", 0))

    return start


@pytest.fixture
def start_router(stack, quick_model):
    """Returns a client, once every node has answered or failed to."""

    async def start(**options):
        usual = {"model": str(quick_model), "port": 0, "grpc_port": 0, "disaggregate": "always"}
        settings = RouterSettings(**usual | options)
        models = {Listing.of(settings): Model.load(settings)}
        running = await stack.enter_async_context(serving(settings, models))
        await until(lambda: all(n.reason != "not reached yet" for n in running.service.pool))
        client = httpx.AsyncClient(base_url=running.url, trust_env=False, verify=False)
        return await stack.enter_async_context(client)

    return start


async def reasons(router):
    return {node["address"]: node["reason"] for node in (await router.get("/mesh")).json()["nodes"]}


async def prefilled_by(router):
    reply = await router.post("/v1/completions", json={"prompt": "One two three", "max_tokens": 2})
    assert reply.status_code == 200, reply.text
    return reply.headers["x-kvrelay-prefill"]


def tls_settings(files):
    return dict(zip(("mesh_tls_cert", "mesh_tls_key", "mesh_tls_ca"), files, strict=True))


async def watch_code(address, membership):
    async with membership.open_channel(address) as channel:
        try:
            await NodeStub(channel).Watch(WatchRequest(), metadata=membership.metadata).read()
        except grpc.aio.AioRpcError as error:
            return error.code().name
    return "OK"


async def test_a_token_lets_members_in_and_no_one_else(start_node, start_router, tmp_path):
    (file := tmp_path / "token").write_text("sesame\r\n")
    prefill = await start_node("prefill", mesh_token_file=str(file))
    decode = await start_node("decode", mesh_token="sesame")
    stranger = await start_node("decode", mesh_token="barley")
    router = await start_router(prefill=(prefill,), decode=(decode, stranger), mesh_token="sesame")
    assert await prefilled_by(router) == prefill
    assert (await reasons(router))[stranger] == "refused: The mesh token is missing or wrong."
    assert await watch_code(prefill, Membership()) == "UNAUTHENTICATED"


async def test_a_decode_node_without_the_token_names_its_link(start_node, start_router):
    prefill, decode = await start_node("prefill", mesh_token="sesame"), await start_node("decode")
    router = await start_router(prefill=(prefill,), decode=(decode,), mesh_token="sesame")
    assert await prefilled_by(router) == "local"
    await asyncio.sleep(1.5)  # past a probe, which must not take it for mended
    *_, entry = (await router.get("/mesh")).json()["nodes"]
    assert "mesh token" in entry["failed_links"][prefill]


async def test_mutual_tls_lets_members_in_and_no_one_else(
    start_node, start_router, tmp_path, caplog
):
    ours = tls_settings(issue(trustme.CA(), CERTIFICATE_NAME, tmp_path / "ours"))
    theirs = tls_settings(self_issued(CERTIFICATE_NAME, tmp_path / "theirs"))
    theirs["mesh_tls_ca"] = ours["mesh_tls_ca"]  # they trust us, and we do not trust them
    prefill, decode = await start_node("prefill", **ours), await start_node("decode", **ours)
    impostor = await start_node("decode", **theirs)
    router = await start_router(prefill=(prefill,), decode=(decode, impostor), **ours)
    assert await prefilled_by(router) == prefill
    assert "handshake" in (await reasons(router))[impostor].lower()
    assert f"{impostor}: unreachable" in caplog.text

    outsider = Membership.of(DecodeSettings(model="", **theirs))
    anonymous = Membership(tls=outsider.tls._replace(certificate=None, key=None))
    for membership in (outsider, anonymous, Membership()):
        assert await watch_code(decode, membership) == "UNAVAILABLE"


async def test_another_checkpoint_is_refused_even_if_it_comes_first(
    start_node, start_router, tmp_path, caplog
):
    other = await start_node("decode", save_quick_llama(tmp_path / "other", seed=1))
    resharded = await start_node("decode", save_quick_llama(tmp_path / "same", shard_size="50KB"))
    dummy = await start_node("decode", load_format="dummy")
    found = await reasons(await start_router(decode=(dummy, other, resharded)))
    assert "weight sample is none" in found[dummy]
    assert found[resharded] is None
    assert "checkpoint" in found[other] and found[other] in caplog.text


def test_a_node_beyond_loopback_needs_a_guard_or_to_be_told_otherwise(tmp_path):
    # An address that no machine has, so that a node which gets past the check cannot listen.
    exposed = DecodeSettings(model="", host="192.0.2.1")
    for host in (exposed.host, "0.0.0.0", "::", ""):
        with pytest.raises(SetupError, match="--insecure"):
            check_listening(dataclasses.replace(exposed, host=host), 0)
    tls = tls_settings(self_issued(CERTIFICATE_NAME, tmp_path))
    for guard in ({"insecure": True}, {"mesh_token": "sesame"}, tls):
        with pytest.raises(SetupError, match="Cannot listen"):
            check_listening(dataclasses.replace(exposed, **guard), 0)
    check_listening(DecodeSettings(model="", host="localhost"), 0)


def test_a_guard_that_is_half_set_up_is_an_error(tmp_path):
    (empty := tmp_path / "empty").write_text("\n")
    certificate, key, _ = self_issued(CERTIFICATE_NAME, tmp_path)
    for settings, cause in [
        ({"mesh_token_file": str(empty)}, "does not hold a token"),
        ({"mesh_token_file": str(tmp_path / "missing")}, "Cannot read"),
        ({"mesh_token_file": str(empty), "mesh_token": "a"}, "not both"),
        ({"mesh_tls_cert": certificate}, "--mesh-tls-ca"),
        (tls_settings([certificate, key, str(empty)]), "no PEM certificate"),
    ]:
        with pytest.raises(SetupError, match=cause):
            Membership.of(DecodeSettings(model="", **settings))
