import asyncio

import pytest

from kvrelay.internal.errors import SetupError
from launcher.clients.chat import read_text
from router.api.progress import REPORT_SECONDS
from tests.launcher.clients.conftest import kvrelay
from tests.router.conftest import ANSWER, EOS


def prompts(rig, node):
    spell = rig.model.tokenizer.token_bytes
    return [b"".join(map(spell, call.request.prompt_token_ids)).decode() for call in node.calls]


async def test_a_conversation_keeps_its_file_and_turns_until_it_is_cleared(rig, node, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("The key is under the mat.")
    typed = "Where?\nAnd then?\n/clear\nAfresh\n"
    ran = await kvrelay("chat", f"{rig.endpoints.url}/v1", "--file", notes, typed=typed)
    assert (ran.status, ran.out) == (0, f"{ANSWER}\n" * 3)
    assert ran.err.count("TTFT") == ran.err.count(f"prefill local, decode {node.address}") == 3
    first, second, third = prompts(rig, node)
    assert "under the mat.\n\nWhere?" in first
    assert second.startswith(first + ANSWER)  # so the prefix cache serves it
    assert "mat" not in third


async def test_a_question_that_got_no_text_is_forgotten(rig, node):
    async def says_nothing(call):
        node.answer = [EOS]
        await call.finish()

    node.scripts = [says_nothing]
    await kvrelay("chat", rig.endpoints.url, typed="Ignored?\nAgain\n")
    assert ["Ignored?" in prompt for prompt in prompts(rig, node)] == [True, False]


async def test_an_answer_cannot_drive_the_terminal(rig, node):
    node.answer = [*rig.model.encode("a\x1b[2Jb"), EOS]
    assert (await kvrelay("chat", rig.endpoints.url, typed="Hi\n")).out == "a[2Jb\n"


async def test_a_terminal_gets_a_bar_while_the_prompt_is_computed(rig, node):
    async def takes_a_while(call):
        node.status.passes.add(
            request_id=call.request.request_id, state="STATE_COMPUTING", remaining_seconds=42
        )
        await asyncio.sleep(3 * REPORT_SECONDS)
        await call.finish()

    node.scripts = [takes_a_while]
    ran = await kvrelay("chat", rig.endpoints.url, typed="Hi\n", FORCE_COLOR="1", TERM="xterm")
    assert ran.out == f"{ANSWER}\n"
    assert "tokens, 42.0s left" in ran.err


async def test_a_script_stops_at_a_refusal(rig, node):
    ran = await kvrelay("chat", rig.endpoints.url, typed="word " * 2000 + "\nHi\n")
    assert (ran.status, ran.out, node.calls) == (1, "", [])
    assert "400" in ran.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_as_its_editor_saved_it(tmp_path, encoding):
    (tmp_path / "f").write_bytes("Café €5\r\nend".encode(encoding))
    assert read_text(tmp_path / "f") == "Café €5\nend"


@pytest.mark.parametrize(
    ("content", "reason"),
    [(None, "No such"), (b" \n", "empty"), (b"%PDF-1.7", "not plain"), (b"PK\3\4\0", "not plain")],
)
def test_a_file_that_is_no_text_is_refused(tmp_path, content, reason):
    if content:
        (tmp_path / "f").write_bytes(content)
    with pytest.raises(SetupError, match=reason):
        read_text(tmp_path / "f")
