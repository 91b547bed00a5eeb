"""The routes that need no node: vLLM's /tokenize and /detokenize, and Anthropic's count."""

from pydantic_core import to_json

from router.api.http.messages.body import MessagesBody
from router.media.pictures import PictureReader
from router.model.preparation import with_pictures
from router.model.served_model import Model
from router.requests.chat import Chat
from router.requests.json_body import read_json
from router.requests.options import TokenId
from router.requests.request import Prompt
from router.requests.schema import FailFastList, Schema


class TokenizeBody(Schema):
    model: str = ""
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @staticmethod
    def read(raw: bytes) -> tuple["TokenizeBody", Prompt]:
        fields = read_json(raw)
        if fields.get("messages") is not None:
            chat = TokenizeChat.parse(fields)
            return chat, chat
        text = TokenizeText.parse(fields)
        return text, text.prompt


class TokenizeText(TokenizeBody):
    prompt: str


class TokenizeChat(TokenizeBody, Chat):
    pass


class DetokenizeBody(Schema):
    model: str = ""
    tokens: FailFastList[TokenId]


def count_tokens(
    model: Model, *, raw: bytes, pictures: PictureReader, context_limit: int | None
) -> bytes:
    body = MessagesBody.read(raw)
    prompt = body.to_prompts()[0]
    model.check_name(body.model)
    return to_json({"input_tokens": len(model.encode(with_pictures(model, prompt, pictures)))})


def tokenize(
    model: Model, *, raw: bytes, pictures: PictureReader, context_limit: int | None
) -> bytes:
    body, prompt = TokenizeBody.read(raw)
    model.check_name(body.model)
    token_ids = model.encode(with_pictures(model, prompt, pictures), None, body.add_special_tokens)
    spellings = map(model.tokenizer.spelling, token_ids)
    reply = {
        "count": len(token_ids),
        "max_model_len": context_limit,
        "tokens": token_ids,
        "token_strs": list(spellings) if body.return_token_strs else None,
    }
    return to_json(reply)


def detokenize(
    model: Model, *, raw: bytes, pictures: PictureReader, context_limit: int | None
) -> bytes:
    body = DetokenizeBody.parse(read_json(raw))
    model.check_name(body.model)
    return to_json({"prompt": model.decode(body.tokens)})
