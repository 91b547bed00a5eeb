"""Fields of other servers that would change the output, and that this one does not have.

Ignoring one would give a wrong answer that looks right, so it is refused by name. Clients send
many of them by default, so the values that change nothing are let through.
"""

import json
from typing import Any

from router.errors import InvalidRequest

NeutralValues = dict[str, list[Any]]

_SHARED: NeutralValues = {
    "allowed_token_ids": [],
    "bad_words": [[]],
    "best_of": [1],
    "format": ["", "text"],
    "grammar_lazy": [False],
    "kv_transfer_params": [{}],
    "logits_processors": [[]],
    "logprob_token_ids": [],
    "nvext": [{}],
    "prompt_logprobs": [],
    "repetition_detection": [{}],
    "structural_tag": [],
    "thinking_token_budget": [-1],
    "truncation_side": ["left"],
    "use_beam_search": [False],
}
CHAT: NeutralValues = _SHARED | {
    "audio": [],
    "chat_template": [],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_reasoning": [True],
    "modalities": [["text"]],
    "output_format": [],
    "system": [""],
    "web_search_options": [],
}
COMPLETION: NeutralValues = _SHARED | {
    "documents": [[]],
    "prompt_embeds": [],
    "suffix": [""],
}
_ONE_ANSWER: NeutralValues = _SHARED | {
    "documents": [[]],
    "echo": [False],
    "n": [1],
    "top_logprobs": [0],
}
RESPONSES: NeutralValues = _ONE_ANSWER | {
    "background": [False],
    "conversation": [],
    "previous_response_id": [],
    "prompt": [],
}
MESSAGES: NeutralValues = _ONE_ANSWER | {"container": [], "mcp_servers": [[]]}
_ENCODINGS: NeutralValues = {
    "activation": [True],
    "messages": [],
    "truncation_direction": ["right", "Right"],
    "truncation_side": ["right"],
}
EMBEDDINGS: NeutralValues = _ENCODINGS | {
    "embd_normalize": [2],
    "embed_dtype": ["float32"],
    "endianness": ["native", "little"],
    "input_type": [],
    "instruction": [""],
    "late_chunking": [False],
    "output_dimension": [],
    "output_dtype": ["float"],
}
PAIRS: NeutralValues = _ENCODINGS | {
    "max_chunks_per_doc": [1],
    "max_tokens_per_query": [0],
    "rank_fields": [["text"], []],
    "raw_scores": [False],
}
# A form's values are text.
AUDIO: NeutralValues = {
    "chunking_strategy": ["auto"],
    "include": [],
    "keywords": [],
    "known_speaker_names": [],
    "known_speaker_references": [],
    "languages": [],
    "timestamp_granularities": ["segment"],
    "to_language": [],
    "use_beam_search": ["false", "False"],
}


def refuse_unsupported(fields: dict[str, Any], unsupported: NeutralValues) -> None:
    for name, value in fields.items():
        if name in unsupported and value is not None and value not in unsupported[name]:
            remedy = (
                f", or set it to {json.dumps(unsupported[name][0])}" if unsupported[name] else ""
            )
            raise InvalidRequest(
                f"{name} is not supported. Leave it out{remedy}.",
                param=name,
                code="unsupported_parameter",
            )


def hosted_tool(name: object) -> InvalidRequest:
    """Returns the refusal of a request that requires a tool which its provider would run."""
    return InvalidRequest(
        f"tool_choice requires {str(name)[:50]}, a hosted tool, which this server does not run.",
        param="tool_choice",
        code="unsupported_parameter",
    )
