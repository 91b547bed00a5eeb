"""A real decode node, called over gRPC."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

from llguidance import LLMatcher

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.decode_pb2 import DecodeRequest
from kvrelay.v1.decode_pb2_grpc import DecodeStub

PROMPT = list(range(1000, 1070))
EOS = 2
SCHEMA = LLMatcher.grammar_from_json_schema(
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 30},
            "sizes": {"type": "array", "items": {"enum": [1, 22]}, "minItems": 4, "maxItems": 6},
        },
        "required": ["name", "sizes"],
        "additionalProperties": False,
    },
    overrides={"whitespace_flexible": False},
)


class Answer:
    def __init__(self, responses):
        assert not any(response.HasField("interruption") for response in responses)
        self.messages = messages = [response.tokens for response in responses]
        self.tokens = [token for message in messages for token in message.token_ids]
        self.logprobs = [entry for message in messages for entry in message.logprobs]
        self.prompt_logprobs = [entry for message in messages for entry in message.prompt_logprobs]
        self.finish = messages[-1].finish_reason


@dataclass
class Client:
    node: DecodeNode
    stub: DecodeStub

    def start(self, sampling=None, **fields):
        usual = {"prompt_token_ids": PROMPT, "max_tokens": 12}
        sampling = {"top_p": 1} | (sampling or {})
        return self.stub.Generate(
            DecodeRequest(expected=self.node.identity, sampling=sampling, **usual | fields)
        )

    async def generate(self, sampling=None, **fields):
        return Answer([response async for response in self.start(sampling, **fields)])


@asynccontextmanager
async def decode_node(engine, grammars, **settings):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 48}
    node = DecodeNode(engine, DecodeSettings(model="", **limits | settings), grammars)
    async with node.serving("127.0.0.1", 0) as address, open_channel(address) as channel:
        yield Client(node, DecodeStub(channel))
