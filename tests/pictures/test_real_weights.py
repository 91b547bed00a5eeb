"""SmolVLM through router, prefill node, wire and decode node, against transformers."""

import openai
import pytest
from PIL import Image, ImageDraw

from tests.pictures.harness import SMOLVLM, Oracle, as_openai, ask, encoded_pictures, user
from tests.support.serve import serve

pytestmark = pytest.mark.slow


def sign(text, width, height):
    image = Image.new("RGB", (width, height), "white")
    size = min(width, height) // 2
    ImageDraw.Draw(image).text(
        (width // 2, height // 2), text, "black", anchor="mm", font_size=size
    )
    return image


def test_float32_equals_transformers():
    """These shapes have few tiles, since each takes seconds."""
    chats = [[user(sign("CAT", 900, 200), "Describe it.")], [user("Read", sign("7", 41, 333))]]
    with serve(SMOLVLM, "--dtype=float32") as mesh:
        replies = [ask(mesh, chat, max_tokens=12) for chat in chats]
    oracle = Oracle(SMOLVLM)
    for chat, reply in zip(chats, replies, strict=True):
        assert reply.headers["x-kvrelay-prefill"] != "local"
        oracle.check_reply(chat, reply)


def test_it_reads_each_picture_once_with_the_default_flags():
    def answer(word, question):
        messages = as_openai([user(sign(word, 800, 200), question)])
        reply = client.chat.completions.create(
            model=SMOLVLM, messages=messages, max_tokens=20, temperature=0
        )
        return reply.choices[0].message.content.upper()

    with serve(SMOLVLM) as mesh, openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="-") as client:
        for word in ("HOUSE", "RIVER"):
            assert word in answer(word, "What word is this?")
        assert "BLACK" in answer("HOUSE", "What colour is the text?")
        assert encoded_pictures(mesh) == 2
