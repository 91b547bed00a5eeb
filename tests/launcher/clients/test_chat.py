import asyncio
import os
import re

from PIL import Image

from launcher.clients.api import RequestFailed
from launcher.clients.chat import _Chat
from launcher.clients.documents import Document
from launcher.clients.settings import ChatSettings
from router.api.progress import REPORT_SECONDS
from tests.launcher.clients.conftest import kvrelay
from tests.router.conftest import ANSWER, EOS
from tests.support.paths import ROOT

RUSSIAN = "Шифр"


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
    assert "400 This model's maximum context length is 1000" in ran.err
    assert "could take 8192, but the server's --max-model-len or its --kv-cache" in ran.err


async def test_an_answer_is_printed_whatever_the_locale_can_spell(rig, node):
    ran = await kvrelay("chat", rig.endpoints.url, "Count!", PYTHONIOENCODING="ascii")
    assert ran.out == " One, two, ? three.\n"


async def test_one_question_gets_every_file_and_what_is_piped_in(rig, node, tmp_path):
    (first := tmp_path / "a.txt").write_bytes(RUSSIAN.encode("cp1251"))
    files = "--file", first, "--file", ROOT / "examples/documents/ferry.pdf"
    flags = "--encoding", "cp1251", "--model", "smol"
    ran = await kvrelay("chat", rig.endpoints.url, *files, "Which?", *flags, typed="One\nTwo")
    assert (ran.status, ran.out) == (0, f"{ANSWER}\n")
    [prompt] = prompts(rig, node)
    assert f"The file a.txt:\n\n{RUSSIAN}\n\nThe file ferry.pdf:\n\nThe Skarn ferry" in prompt
    assert "The file stdin:\n\nOne\nTwo\n\nWhich?" in prompt


async def test_a_file_that_the_server_refuses_is_dropped_and_the_others_stay(rig, node, tmp_path):
    (tmp_path / "my notes.txt").write_text("The key is under the mat.")
    (tmp_path / "long.txt").write_text("word " * 2000)
    Image.new("RGB", (8, 8)).save(tmp_path / "dot.png")
    lines = [f"/file {tmp_path}/long.txt", rf"/file {tmp_path}/my\ notes.txt", "Where?"]
    lines += [f"/file '{tmp_path}/dot.png'", "Where?", "Where?", "/quit"]
    keyboard, terminal = os.openpty()
    os.write(keyboard, "".join(f"{line}\n" for line in lines).encode())
    ran = await kvrelay("chat", rig.endpoints.url, terminal=terminal)
    os.close(keyboard)
    os.close(terminal)
    dropped = [line.split()[1] for line in ran.err.splitlines() if line.startswith("Dropped")]
    assert dropped == ["long.txt.", "dot.png."]
    [prompt] = prompts(rig, node)
    assert "under the mat.\n\nWhere?" in prompt


def test_a_long_text_overflows_the_context_and_a_heavy_photo_the_body(capsys):
    for refusal in (RequestFailed("Over the context limit.", 400), RequestFailed("Too big.", 413)):
        chat = _Chat(ChatSettings(served_model_name="smol"))
        chat.add(Document("photo.jpg", "A" * 3_000_000, is_picture=True))
        chat.add(Document("long.txt", "word " * 20_000))
        chat.recover_from(refusal, "Where?")
    assert re.findall(r"Dropped (\S+)\.", capsys.readouterr().err) == ["long.txt", "photo.jpg"]
