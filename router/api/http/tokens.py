"""The request bodies of vLLM's /tokenize and /detokenize."""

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
