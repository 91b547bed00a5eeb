"""From a client's arguments to the service's messages."""

import json
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from kvrelay.v1 import inference_pb2 as pb

Json: TypeAlias = Mapping[str, Any]
# As in OpenAI's API, or a choice that `chat` returned, which stands for the assistant's turn.
Message: TypeAlias = Json | pb.ChatMessage | pb.GenerateResponse
Prompt: TypeAlias = str | Sequence[int]


class Options(TypedDict, total=False):
    """As in inference.proto. Give at most one of the last five."""

    model: str
    n: int
    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    add_special_tokens: bool
    truncate_prompt_tokens: int
    top_logprobs: int
    echo: bool
    return_progress: bool
    priority: int
    cache_salt: str
    json_schema: Json
    strict: bool
    json_object: bool
    regex: str
    choice: Sequence[str]
    grammar: str


class ChatOptions(Options, total=False):
    tools: Sequence[Json]  # as in OpenAI's API, or only their `function`s
    tool_choice: str | Json
    parallel_tool_calls: bool
    continue_final_message: bool
    chat_template_kwargs: Json


class EmbedOptions(TypedDict, total=False):
    model: str
    dimensions: int
    truncate_prompt_tokens: int
    prompt_name: str
    add_special_tokens: bool
    normalize: bool
    priority: int


class RerankOptions(TypedDict, total=False):
    model: str
    top_n: int
    return_documents: bool
    truncate_prompt_tokens: int
    max_tokens_per_doc: int
    use_activation: bool
    instruction: str
    priority: int


_OF_CONVERSATION = ChatOptions.__optional_keys__ - Options.__optional_keys__
_FORMATS = ("json_schema", "json_object", "regex", "choice", "grammar")


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest(model=options.get("model", ""), options=_options(options))
    if isinstance(prompt, str):
        request.text = prompt
    else:
        request.tokens.ids.extend(prompt)
    return request


def chat_request(messages: Sequence[Message], options: ChatOptions) -> pb.ChatRequest:
    rest = {name: value for name, value in options.items() if name not in _OF_CONVERSATION}
    return pb.ChatRequest(
        model=options.get("model", ""),
        conversation=_conversation(messages, options),
        options=_options(rest),
    )


def tokenize_request(prompt: str | Sequence[Message], options: ChatOptions) -> pb.TokenizeRequest:
    request = pb.TokenizeRequest(
        model=options.get("model", ""), add_special_tokens=options.get("add_special_tokens")
    )
    if isinstance(prompt, str):
        request.text = prompt
    else:
        request.conversation.CopyFrom(_conversation(prompt, options))
    return request


def embed_request(inputs: str | Sequence[Prompt], options: EmbedOptions) -> pb.EmbedRequest:
    request = pb.EmbedRequest(**_known(options, EmbedOptions.__optional_keys__))
    for each in [inputs] if isinstance(inputs, str) else inputs:
        if isinstance(each, str):
            request.inputs.add(text=each)
        elif isinstance(each, int):
            raise TypeError("Put an input's token ids in a list of their own, as in [[101, 102]].")
        else:
            request.inputs.add(tokens=pb.TokenIds(ids=each))
    return request


def rerank_request(
    query: str, documents: Sequence[str], options: RerankOptions
) -> pb.RerankRequest:
    if isinstance(documents, str):  # protobuf would rank its letters
        raise TypeError("documents must be a list of strings.")
    fields = _known(options, RerankOptions.__optional_keys__)
    return pb.RerankRequest(query=query, documents=documents, **fields)


def _known(options: Json, names: Set[str]) -> dict[str, Any]:
    """Returns the options that are not None, and raises for any that is not among `names`."""
    fields = {name: value for name, value in options.items() if value is not None}
    if unknown := fields.keys() - names:
        raise TypeError(f"There is no option {min(unknown)!r}.")
    return fields


def _options(options: Json) -> pb.GenerationOptions:
    fields = _known(options, Options.__optional_keys__)
    fields.pop("model", None)
    if not fields.get("json_object"):
        fields.pop("json_object", None)
    if len(fields.keys() & _FORMATS) > 1:  # protobuf would keep the last, without a word
        raise TypeError(f"Give only one of {', '.join(_FORMATS)}.")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if "json_schema" in fields:
        fields["json_schema"] = _json(fields["json_schema"])
    if "choice" in fields:
        fields["choice"] = pb.Choices(texts=fields["choice"])
    if fields.get("top_k") == -1:
        fields["top_k"] = 0
    return pb.GenerationOptions(**fields)


def _conversation(messages: Sequence[Message], options: ChatOptions) -> pb.Conversation:
    conversation = pb.Conversation(
        messages=map(_message, messages),
        tools=map(_tool, options.get("tools") or ()),
        parallel_tool_calls=options.get("parallel_tool_calls"),
        continue_final_message=options.get("continue_final_message", False),
        chat_template_kwargs=_json(options.get("chat_template_kwargs")),
    )
    if isinstance(choice := options.get("tool_choice"), str):
        conversation.tool_choice = choice
    elif choice:
        conversation.tool_name = choice.get("function", choice)["name"]
    return conversation


def _message(message: Message) -> pb.ChatMessage:
    if isinstance(message, pb.ChatMessage):
        return message
    if isinstance(message, pb.GenerateResponse):
        return pb.ChatMessage(
            role="assistant",
            content=message.text,
            reasoning=message.reasoning,
            tool_calls=message.tool_calls,
        )
    names = ("role", "content", "reasoning", "tool_call_id")
    fields = {name: message[name] for name in names if name in message}
    if not isinstance(fields.get("content") or "", str):
        fields["parts"] = map(_part, fields.pop("content"))
    return pb.ChatMessage(**fields, tool_calls=map(_call, message.get("tool_calls") or ()))


def _part(part: object) -> pb.ContentPart:
    """Takes a part as in OpenAI's API, or a plain text, or a picture's bytes or path."""
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return pb.ContentPart(text=text)
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return pb.ContentPart(image_url=url)
        case bytes():
            return pb.ContentPart(image=part)
        case Path():
            return pb.ContentPart(image=part.read_bytes())
    raise TypeError("A content part is a text, an image_url, or a picture's bytes or Path.")


def _call(call: Json) -> pb.ToolCall:
    function = call["function"]
    arguments = _json(function.get("arguments"))
    return pb.ToolCall(id=call.get("id", ""), name=function["name"], arguments=arguments)


def _tool(tool: Json) -> pb.Tool:
    function = tool.get("function", tool)
    fields = {name: function.get(name) for name in ("name", "description", "strict")}
    return pb.Tool(**fields, parameters=_json(function.get("parameters")))


def _json(value: Json | str | None) -> str:
    return json.dumps(dict(value)) if isinstance(value, Mapping) else value or ""
