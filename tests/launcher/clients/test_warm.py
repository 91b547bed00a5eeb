from router.requests.options import LOWEST_PRIORITY
from tests.launcher.clients.conftest import kvrelay


async def test_it_computes_the_prefix_that_chat_will_send_at_the_lowest_priority(
    rig, node, tmp_path
):
    (notes := tmp_path / "my notes, too.txt").write_text("The key is under the mat.")
    flags = rig.endpoints.url, "--file", notes, "--system", "Be brief."
    ran = await kvrelay("warm", *flags)
    await kvrelay("chat", *flags, typed="Where?\n")
    warm, chat = (call.request for call in node.calls)
    assert ran.status == 0
    assert ran.out.startswith(f"{notes}: {len(warm.prompt_token_ids)} tokens (0 cached) in ")
    assert (warm.priority, warm.max_tokens, chat.priority) == (LOWEST_PRIORITY, 1, 0)

    spell = rig.model.tokenizer.token_bytes
    warmed, asked = (b"".join(map(spell, each.prompt_token_ids)) for each in (warm, chat))
    assert warmed.partition(b"the mat.")[:2] == asked.partition(b"the mat.")[:2]
    assert warm.cache_salt == chat.cache_salt


async def test_it_goes_on_past_files_that_are_missing_or_too_long(rig, node, tmp_path):
    (tmp_path / "long").write_text("word " * 2000)
    (tmp_path / "good").write_text("Hello")
    files = [tmp_path / name for name in ("missing", "long", "good")]
    ran = await kvrelay("warm", rig.endpoints.url, "--file", *files)
    assert (ran.status, ran.out.count("\n"), len(node.calls)) == (1, 1, 1)
    missing, long, total = ran.err.splitlines()
    assert ("No such" in missing, "400" in long, total) == (True, True, "2 of 3 files failed.")
