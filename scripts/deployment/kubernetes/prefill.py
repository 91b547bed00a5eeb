"""The prefill nodes as a router sees them, and a prompt that keeps one busy."""

from deployment.checking import Client, Json, new_document

LONG_PROMPT_SECONDS = 3.0
SENTENCE_TOKENS = 10


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def prefill_nodes(client: Client) -> list[Json]:
    """Returns those of the model that chats, as one of the routers sees them."""
    nodes = client.ready_nodes()
    models = {node["model"] for node in nodes if node["role"] == "decode"}
    return [node for node in nodes if node["role"] == "prefill" and node["model"] in models]


def long_prompt(node: Json) -> tuple[str, float]:
    """Returns a prompt that takes the node a few seconds, if one fits, and its predicted time."""
    cost = node["cost"]
    for tokens in range(500, node["max_model_len"] * 3 // 4, 100):
        seconds = tokens * (cost["per_token_seconds"] + tokens * cost["per_token_squared_seconds"])
        if seconds > LONG_PROMPT_SECONDS:
            break
    return new_document(tokens // SENTENCE_TOKENS), seconds
