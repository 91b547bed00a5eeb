"""The messages of `chat` and `warm`. Other words would miss the KV that users have stored."""

from collections.abc import Sequence

from launcher.clients.api import Json
from launcher.clients.documents import Document


def system_messages(system: str | None) -> list[Json]:
    return [{"role": "system", "content": system}] if system else []


def user_message(documents: Sequence[Document], question: str = "") -> Json:
    """Puts the pictures and then the texts before the question, as a prefix for the cache."""
    parts: list[Json] = [
        {"type": "image_url", "image_url": {"url": each.content}}
        for each in documents
        if each.is_picture
    ]
    texts = [
        f"The file {each.name}:\n\n{each.content}" for each in documents if not each.is_picture
    ]
    text = "\n\n".join([*texts, question] if question else texts)
    if parts and text:
        parts.append({"type": "text", "text": text})
    return {"role": "user", "content": parts or text}
