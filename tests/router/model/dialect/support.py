"""Tiny tokenizers, templates and tools, and a way to run a parser that checks its deltas."""

import functools
import json
from dataclasses import dataclass, field

import tokenizers

from router.model.dialect import Dialect
from router.model.tokenizer import Tokenizer
from router.requests.tools import Tool, ToolUse

# Only the words by which each family's template is known.
TEMPLATES = {
    "hermes": "<tool_call>{{ message.tool_calls }}</tool_call>",
    "qwen_coder": "<tool_call><function=f><parameter=key>{{ message.tool_calls }}",
    "llama": "<|start_header_id|>ipython {{ message.tool_calls }} only supports single tool-calls",
    "mistral_list": "[TOOL_CALLS]{{ message.tool_calls }}",
    "mistral": "[TOOL_CALLS]{{ message.tool_calls }}[ARGS]",
    "granite": "Respond with <|tool_call|> and a list. {{ message.content }}",
    "glm4": '{{ message.get("metadata", "") }}<|observation|>',
    "glm45": "<tool_call>{{ message.tool_calls }}<arg_key>",
    "tagged_list": "<tool_calls>{{ message.tool_calls }}",
    "gemma4": "<|tool_call>{{ message.tool_calls }}<|channel>",
    "llama4": "<|python_start|>{{ message.tool_calls }}",
}
# The quick tier's random tests leave these out. Their code is that of Granite's lists.
SLOW_FAMILIES = ("tagged_list", "llama4")
MARKERS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<think>", "</think>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<|assistant|>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<tool_calls>", "</tool_calls>", "<|python_start|>", "<|python_end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
]
SPELLINGS = ["special", "added", "text"]  # what a tokenizer makes of the markers
EOS = 256

WEATHER = Tool(
    "weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"$ref": "#/$defs/unit"},
            "hourly": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
            "also": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        },
        "required": ["city", "days"],
        "$defs": {"unit": {"enum": ["C", "F"]}},
    },
    strict=False,
)
NOW = Tool("now", {}, strict=False)
AUTO = ToolUse((WEATHER, NOW), required=False, parallel=True)


@functools.cache
def backend(spelling):
    """One token for each byte, then EOS, then the markers."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<|eos|>", *(MARKERS if spelling == "special" else [])])
    made.add_tokens(MARKERS if spelling == "added" else [])
    return made


@functools.cache
def dialect(family, spelling="special", reasoning="qwen3"):
    return Dialect.detect(TEMPLATES[family], Tokenizer(backend(spelling)), None, reasoning)


@dataclass
class Joined:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments]
    ids: list = field(default_factory=list, compare=False)

    def add(self, parsed):
        self.reasoning += parsed.reasoning
        self.text += parsed.text
        for delta in parsed.calls:
            if delta.index == len(self.calls):
                assert delta.id and delta.name and delta.id not in self.ids
                self.calls.append([delta.name, ""])
                self.ids.append(delta.id)
            else:
                assert (delta.index, delta.id, delta.name) == (len(self.calls) - 1, None, None)
                assert delta.arguments
            self.calls[-1][1] += delta.arguments

    @property
    def decoded(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(of, pieces, tools=AUTO, *, tail="", constrained=False, flush=True):
    """A string for `pieces` is pushed one character at a time."""
    parser, joined = of.parser(tail, tools, constrained=constrained), Joined()
    for piece in pieces:
        joined.add(parser.push(piece))
    if flush:
        joined.add(parser.flush())
    return joined
