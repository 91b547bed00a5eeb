"""Between the service's messages and the router's own types, which check them as they do HTTP."""

from google.protobuf.message import Message

from kvrelay.v1 import inference_pb2 as pb
from router.answers.delta import Delta
from router.answers.generation import Generation
from router.errors import InvalidRequest
from router.media.sources import PictureSource
from router.requests.chat import MAX_MESSAGES, MAX_TOOLS, Chat
from router.requests.history import Part, newest_turn
from router.requests.json_body import MAX_CONTAINERS, read_json
from router.requests.options import Options
from router.requests.request import Prompt
from router.requests.schema import Json


def read_prompt(request: pb.GenerateRequest | pb.ChatRequest | pb.TokenizeRequest) -> Prompt:
    match set_fields(request):
        case {"conversation": conversation}:
            return _chat(conversation)
        case {"tokens": tokens}:
            return list(tokens.ids)
        case {"text": text}:
            return str(text)
    raise InvalidRequest("The prompt is empty.")


def read_options(request: pb.GenerateRequest | pb.ChatRequest) -> Options:
    options = request.options
    fields = set_fields(options) | {
        "model": request.model,
        "stop": list(options.stop),
        "stop_token_ids": list(options.stop_token_ids),
        "logit_bias": dict(options.logit_bias),
    }
    if name := options.WhichOneof("format"):
        value = list(options.choice.texts) if name == "choice" else fields[name]
        fields["structured_outputs"] = {
            name.removesuffix("_schema"): value,
            "strict": options.strict,
        }
    return Options.parse(fields)


def response(delta: Delta, generation: Generation) -> pb.GenerateResponse:
    message = pb.GenerateResponse(
        index=delta.index,
        text=delta.text,
        reasoning=delta.reasoning,
        token_ids=delta.token_ids,
        logprobs=delta.logprobs,
        finish_reason=delta.finish_reason,
        stop=delta.stop if isinstance(delta.stop, str) else "",
        usage=usage(generation) if delta.finish_reason else None,
    )
    for call in delta.calls:
        message.tool_calls.add(
            index=call.index, id=call.id, name=call.name, arguments=call.arguments
        )
    if delta.echo:
        message.prompt_token_ids.extend(delta.echo.token_ids)
        message.prompt_logprobs.extend(delta.echo.logprobs)
    return message


def usage(generation: Generation) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=generation.prompt_tokens,
        completion_tokens=generation.completion_tokens,
        cached_tokens=generation.cached_tokens,
    )


def _chat(conversation: pb.Conversation) -> Chat:
    _check_size(conversation)
    newest = newest_turn([{"role": message.role} for message in conversation.messages])
    messages = [
        _message(message, index, is_newest=index == newest)
        for index, message in enumerate(conversation.messages)
    ]
    fields = set_fields(conversation) | {
        "messages": messages,
        "tools": [
            {"function": _with_json(set_fields(t), "parameters")} for t in conversation.tools
        ],
    }
    if conversation.HasField("tool_name"):
        fields["tool_choice"] = {"function": {"name": conversation.tool_name}}
    return Chat.parse(_with_json(fields, "chat_template_kwargs"))


def _check_size(conversation: pb.Conversation) -> None:
    """Refuses too many messages, tools or calls, before any is converted.

    An empty message is 2 bytes, so a request can have millions.
    """
    for name, most in (("messages", MAX_MESSAGES), ("tools", MAX_TOOLS)):
        if len(getattr(conversation, name)) > most:
            raise InvalidRequest(f"{name}: There should be at most {most}.", param=name)
    if sum(len(message.tool_calls) for message in conversation.messages) > MAX_CONTAINERS // 2:
        raise InvalidRequest(f"The messages have more than {MAX_CONTAINERS // 2} tool calls.")


def _message(message: pb.ChatMessage, index: int, *, is_newest: bool) -> Json:
    calls = [{"id": call.id, "function": set_fields(call)} for call in message.tool_calls]
    fields = set_fields(message) | {"tool_calls": calls}
    if message.parts:
        refusable = is_newest and message.role == "user"
        parts = [_part(part, f"messages.{index}.parts", refusable) for part in message.parts]
        fields["content"] = [message.content, *parts] if message.content else parts
    return fields


def _part(part: pb.ContentPart, param: str, refusable: bool) -> Part:
    match kind := part.WhichOneof("part"):
        case "text":
            return part.text
        case "image" | "image_url":
            return PictureSource(getattr(part, kind), kind, param, refusable)
    raise InvalidRequest(f"{param}: A part should have text, image or image_url.", param=param)


def _with_json(fields: Json, name: str) -> Json:
    """Returns the fields with that one, if it is there, parsed as JSON."""
    return fields | {name: read_json(fields[name], name)} if name in fields else fields


def set_fields(message: Message) -> Json:
    """Returns the message's fields that are set, by name."""
    return {field.name: value for field, value in message.ListFields()}
