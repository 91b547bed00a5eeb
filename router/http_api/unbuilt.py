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
    "echo": [False],
    "frequency_penalty": [0],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "kv_transfer_params": [{}],
    "logit_bias": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "n": [1],
    "presence_penalty": [0],
    "prompt_logprobs": [],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "structured_outputs": [{}],
    "top_k": [0, -1],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
}
CHAT: NeutralValues = _SHARED | {
    "add_generation_prompt": [True],
    "add_special_tokens": [False],
    "audio": [],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [[]],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "web_search_options": [],
}
COMPLETION: NeutralValues = _SHARED | {
    "add_special_tokens": [True],
    "prompt_embeds": [],
    "suffix": [""],
}


def refuse_unbuilt(fields: dict[str, Any], unbuilt: NeutralValues) -> None:
    for name, value in fields.items():
        if name in unbuilt and value is not None and value not in unbuilt[name]:
            remedy = f", or set it to {json.dumps(unbuilt[name][0])}" if unbuilt[name] else ""
            raise InvalidRequest(
                f"{name} is not supported. Leave it out{remedy}.",
                param=name,
                code="unsupported_parameter",
            )
