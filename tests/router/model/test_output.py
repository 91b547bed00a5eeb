"""From tokens to text: streamed in any pieces, an answer equals the whole one."""

import itertools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvrelay.v1.decode_pb2 import Sampling, Tokens
from router.answers.delta import Delta
from router.answers.detokenizer import Detokenizer
from router.answers.output import OutputProcessor
from router.model.dialect import Dialect
from router.model.tokenizer import Tokenizer
from router.requests.options import Options
from router.requests.request import Arrival, ValidRequest
from router.requests.tools import Tool, ToolUse

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
LETTERS = "ab \né霓🦩\ufffd"


@pytest.fixture(scope="module")
def byte_level(model_folder):
    return tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece():
    """Built as Llama 2's is: a space before the first word, and bytes for unknown characters."""
    pieces = ["▁", "a", "b", "é", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "a"), ("▁", "b")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.add_special_tokens(["<s>"])
    return backend


def detokenize(tokenizer, token_ids, preceding=()):
    detokenizer = Detokenizer(tokenizer, preceding)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()


@quick
@given(token_ids=st.lists(st.integers(0, 300) | st.integers(0, 49200)))
def test_any_tokens_read_as_the_library_reads_them(served_model, byte_level, token_ids):
    assert detokenize(served_model.tokenizer, token_ids) == byte_level.decode(token_ids)


@quick
@given(prompt=st.text(LETTERS), output=st.text(LETTERS))
def test_sentencepiece_keeps_a_leading_space_only_after_text(sentencepiece, prompt, output):
    tokenizer = Tokenizer(sentencepiece)
    prompt_ids = sentencepiece.encode("<s>" + prompt).ids
    output_ids = sentencepiece.encode(output).ids
    whole = sentencepiece.decode(prompt_ids + output_ids)
    assert prompt + detokenize(tokenizer, output_ids, prompt_ids) == whole
    assert detokenize(tokenizer, output_ids) == output


def answer_in_messages(tokenizer, token_ids, stops, sizes, parser=None):
    request = ValidRequest(
        options=Options.parse({"stop": stops}),
        arrival=Arrival(),
        prompt_token_ids=[100],
        continues_prompt=True,
        sampling=Sampling(),
        max_tokens=len(token_ids),
        stop_token_ids=frozenset(),
    )
    output, deltas = OutputProcessor(tokenizer, request, parser=parser), []
    for size in itertools.cycle(sizes):
        message, token_ids = token_ids[:size], token_ids[size:]
        reason = None if token_ids else FINISH_REASON_LENGTH
        deltas.append(output.push(Tokens(token_ids=message, finish_reason=reason)))
        if deltas[-1].finish_reason:
            break
    return Delta.join(deltas)


@quick
@given(
    text=st.text(LETTERS, min_size=1, max_size=30),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=5),
    sizes=st.lists(st.integers(1, 4), min_size=1),
)
def test_the_joined_stream_is_the_plain_answer(served_model, text, stops, sizes):
    tokenizer, token_ids = served_model.tokenizer, served_model.encode(text)
    streamed = answer_in_messages(tokenizer, token_ids, stops, sizes)
    assert streamed == answer_in_messages(tokenizer, token_ids, stops, [len(token_ids)])
    assert not any(stop in streamed.text for stop in stops)
    if any(stop in text for stop in stops):
        assert streamed.finish_reason == FINISH_REASON_STOP
        assert any(text.startswith(streamed.text + stop) for stop in stops)
    else:
        assert (streamed.text, streamed.finish_reason) == (text, FINISH_REASON_LENGTH)


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool", "\n", " ", "é🦩", "}"),
    *('{"name": "f", "arguments": ', '{"a": "霓"}', '<tool_call>{"name":"f"}</tool_call>'),
    '<tool_call>\n{"name": "f", "arguments": {"a": [1, "}"]}}\n</tool_call>',
]


def test_reasoning_and_calls_join_to_the_plain_answer_too(served_model):
    tokenizer, kinds = served_model.tokenizer, set()
    dialect = Dialect.detect(None, tokenizer, "hermes", "qwen3")
    tools = ToolUse((Tool("f", {}, strict=False),), required=False, parallel=True)

    def answer(token_ids, stops, sizes, tail):
        parser = dialect.parser(tail, tools, constrained=False)
        joined = answer_in_messages(tokenizer, token_ids, stops, sizes, parser)
        calls = [(call.index, call.name, call.arguments) for call in joined.calls]
        return joined.reasoning, joined.text, calls, joined.called_tools, joined.finish_reason

    @quick
    @given(
        pieces=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=10),
        stops=st.lists(st.sampled_from(["🦩 ", "}\n", "1,"]), max_size=1),
        sizes=st.lists(st.integers(1, 6), min_size=1),
        tail=st.sampled_from(["", "<think>"]),
    )
    def check(pieces, stops, sizes, tail):
        token_ids = served_model.encode("".join(pieces))
        plain = answer(token_ids, stops, [len(token_ids)], tail)
        assert answer(token_ids, stops, sizes, tail) == plain
        kinds.update(kind for kind in range(3) if plain[kind])

    check()
    assert kinds == {0, 1, 2}


def test_sentencepiece_adds_no_space_between_pieces(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    token_ids = tokenizer.encode_pieces(["a <", "s> b"], add_special_tokens=False)
    assert tokenizer.special_ids.isdisjoint(token_ids)
    assert tokenizer.decode(token_ids) == "a <s> b"


def test_sentencepiece_keeps_the_space_that_a_format_begins_with(sentencepiece):
    request = ValidRequest(
        options=Options.parse({"structured_outputs": {"choice": [" a"]}}),
        arrival=Arrival(),
        prompt_token_ids=[1],
        continues_prompt=False,
        sampling=Sampling(),
        max_tokens=1,
        stop_token_ids=frozenset(),
    )
    tokenizer = Tokenizer(sentencepiece)
    output = OutputProcessor(tokenizer, request)
    assert output.push(Tokens(token_ids=[tokenizer.token_id("▁a")])).text == " a"
