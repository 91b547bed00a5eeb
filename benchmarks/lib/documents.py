"""A long text that every machine has, and questions on it."""

from pydoc_data.topics import topics
from typing import Any

from benchmarks.lib.client import Answer, Server

TEXT = "\n".join(topics[name] for name in sorted(topics))  # Python's language reference


def ask_about(server: Server, tokenizer: Any, document: str, question: str) -> Answer:
    """Asks for a short answer. `tokenizer` is transformers', which renders the chat."""
    chat = [{"role": "user", "content": f"{document}\n\n{question}"}]
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(rendered, add_special_tokens=False)
    return server.complete(prompt, max_tokens=40, ignore_eos=False)
