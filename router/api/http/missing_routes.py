"""Says why a path is not served, where the reason can be told."""

import re
from collections.abc import Collection

# Routes of OpenAI, Anthropic, vLLM, llama.cpp and Ollama, by how they begin after any /v1.
_UNSERVED = {
    "embed|embedding|pooling": "Embeddings are at /v1/embeddings.",
    "reranking|ranking": "Reranking is at /v1/rerank.",
    "classify|moderations": "This mesh does not classify. It scores pairs, at /rerank and /score.",
    "audio|images|videos|realtime": (
        "This mesh makes no sound or images. It transcribes files, at /v1/audio/transcriptions."
    ),
    "files|uploads|batches|messages/batches|vector_stores|fine_tuning": (
        "This mesh stores no files or jobs. Send each request on its own."
    ),
    "assistants|threads|conversations|responses/.+|chat/completions/.+": (
        "This mesh stores no responses or conversations. Send the whole history in each request."
    ),
    "(un)?load_lora_adapter|lora-adapters": (
        "Adapters are given at start-up, with --lora-modules. A request names one as its model."
    ),
    "completion|infill|props|slots|apply-template": (
        "That is llama.cpp's own API. Use an OpenAI client, with a base URL that ends in /v1."
    ),
    "api/(chat|generate|tags|show|embed|embeddings|version)": (
        "That is Ollama's API. Use an OpenAI client, with a base URL that ends in /v1."
    ),
}


def explain_missing(path: str, served: Collection[str]) -> str:
    """Returns a sentence or two for the 404 of a path."""
    bare = re.sub(r"^(/+v\d+(?=/))*/+", "", path).rstrip("/")
    rest = path.removeprefix("/v1")
    if re.match(r"/v\d+/", rest) and rest in served:
        return f"The route is {rest}. This client adds the version, so take /v1 off the base URL."
    if f"/v1/{bare}" in served:
        return f"The route is /v1/{bare}. The client's base URL should end in /v1."
    if f"/{bare}" in served:
        return f"The route is /{bare}, without /v1."
    for routes, reason in _UNSERVED.items():
        if re.match(f"({routes})(/|$)", bare):
            return reason
    return "/docs lists the routes."
