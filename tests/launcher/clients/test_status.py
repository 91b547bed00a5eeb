from launcher.processes.ports import reserved_port
from tests.launcher.clients.conftest import kvrelay


async def test_the_table_has_each_nodes_figures_and_why_one_is_down(rig):
    kv = {"kv_tokens_held": 250, "kv_tokens_cached": 100, "kv_tokens_total": 1000}
    node = await rig.add("decode", running=3, waiting=1, cpus="0-2", **kv)
    node.status.passes.add(request_id="r", state=1, end=6000, share=0.4, remaining_seconds=12)
    gone = await rig.add("prefill")
    await rig.start(disaggregate="never")
    node.cached_tokens = 32
    await rig.complete(list(range(64)))
    await gone.stop()
    await rig.sees(gone, state="down")

    ran = await kvrelay("status", rig.endpoints.url)
    *_, down, ready, running, note = ran.out.splitlines()
    assert ran.status == 0
    assert down.split() == ["prefill", gone.address, "down"]
    assert ready.split()[:5] == ["decode", node.address, "ready", "0-2", "3/1"]
    assert ready.split()[6:9] == ["25%", "10%", "50%"]
    assert running == f"{node.address}: computing tokens 0 to 6,000 of r, 40%, 12.0s left"
    assert note.startswith(f"{gone.address}: unreachable")

    await node.stop()
    await rig.sees(node, state="down")
    assert (await kvrelay("status", rig.endpoints.url)).status == 1


async def test_a_missing_key_or_server_gets_one_clear_line(rig, tmp_path):
    await rig.add("decode")
    await rig.start(api_key=("key",))
    refused = await kvrelay("status", rig.endpoints.url)
    assert (refused.status, refused.err.count("\n")) == (1, 1)
    assert "--api-key" in refused.err
    assert (await kvrelay("status", rig.endpoints.url, KVRELAY_API_KEY="key")).status == 0
    (config := tmp_path / "mesh.yaml").write_text(f"api-key: key\nport: {rig.http.base_url.port}")
    assert (await kvrelay("status", "--config", config)).status == 0
    with reserved_port("127.0.0.1") as port:
        absent = await kvrelay("status", f"http://127.0.0.1:{port}")
    assert (absent.status, absent.err.count("\n")) == (1, 1)
    assert "Cannot connect" in absent.err
