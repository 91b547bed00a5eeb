"""Seeded fuzzing of the parsers: any input is taken whole, or refused in the one expected way."""

import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.graph.cache_layout import CacheLayout
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.kv.transfer.receiver import BadTransferError, Receiver
from kvrelay.internal import settings as flags
from kvrelay.internal import units
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.weight_files import sample_digest
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.net.keys import AcceptedKeys
from kvrelay.internal.net.kv_wire import checksum, payload_bytes
from kvrelay.v1.prefill_pb2 import KV_DTYPE_INT8, KvChunk
from router.api.http.completions.body import ChatBody, CompletionBody
from router.errors import InvalidRequest
from router.requests import json_body
from router.settings import parse_origin

SHAPE = CacheSpec(CacheLayout.full(2), 2, 4, torch.float32)
BLOCKS, WANTED = [3, 1], range(30, 40)

texts = st.text(st.characters() | st.sampled_from('"\\[]{}\ud83d'), max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def mostly(*usual):
    return st.sampled_from([*usual * 8, 0, 1, 2, 31, 41, 2**31 - 1])


@st.composite
def chunks(draw):
    """Nearly right, since a random one would never get past the first check."""
    chunk = KvChunk(
        layer=draw(mostly(0, 1)),
        heads={"begin": draw(mostly(0)), "end": draw(mostly(1, 2))},
        positions={"begin": draw(mostly(30, 30, 35)), "end": draw(mostly(35, 40))},
        dtype=draw(mostly(1, 2, 3, 4)),
    )
    size = min(max(payload_bytes(chunk, SHAPE.dim), 0), 4096)
    cells = 2 * (chunk.heads.end - chunk.heads.begin) * SHAPE.dim
    cells *= chunk.positions.end - chunk.positions.begin
    split = cells if chunk.dtype == KV_DTYPE_INT8 else size
    split += draw(st.sampled_from([0] * 9 + [-4, 1]))
    payload = b"\x3c" * (size + draw(st.sampled_from([0] * 9 + [-1, 4])))
    chunk.data, chunk.scales = payload[:split], payload[split:]
    chunk.checksum = checksum(chunk.data, chunk.scales) ^ draw(st.sampled_from([0] * 9 + [1]))
    return chunk


def test_a_chunk_writes_its_own_box_or_nothing():
    kv, outcomes = PagedKv(SHAPE, 5), set()

    @settings(max_examples=300)
    @given(st.lists(chunks(), min_size=1, max_size=6))
    def feed(stream):
        receiver = Receiver(kv, BLOCKS, WANTED)
        for chunk in stream:
            expected = kv.tensor.zero_() != 0
            try:
                receiver.write(chunk)
            except BadTransferError as error:
                outcomes.add(str(error))
            else:
                outcomes.add(chunk.dtype)
                assert chunk.checksum == checksum(chunk.data, chunk.scales)
                for at in range(chunk.positions.begin, chunk.positions.end):
                    assert at in WANTED
                    heads = slice(chunk.heads.begin, chunk.heads.end)
                    expected[BLOCKS[at // 32], chunk.layer, heads, :, at % 32] = True
            assert torch.equal(kv.tensor != 0, expected)

    feed()
    assert outcomes > {1, 2, 3, 4}  # every dtype was written, and some chunks were refused


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(values, st.integers(58, 63))
def test_the_depth_that_is_checked_is_the_depth_that_is_parsed(value, wrappers):
    body = {"x": value}
    for _ in range(wrappers):
        body = {"x": body}
    too_deep = depth_of(body) > json_body.MAX_DEPTH
    with pytest.raises(InvalidRequest, match="nested") if too_deep else contextlib.nullcontext():
        assert depth_of(json_body.read_json(json.dumps(body).encode())) == depth_of(body)


FIELDS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields, "n", "tools"})
messages = st.lists(
    st.fixed_dictionaries({"role": st.just("user") | values, "content": values}), max_size=2
)


@settings(max_examples=250)
@given(
    st.dictionaries(st.sampled_from(FIELDS), values | messages, max_size=2),
    st.sampled_from([ChatBody, CompletionBody]),
    st.none() | st.tuples(st.integers(0, 99), st.binary(max_size=3)),
)
def test_a_body_is_read_or_refused_in_words_that_can_be_sent(fields, body_type, damage):
    raw = json.dumps({"prompt": "a", "messages": [{"role": "user"}]} | fields).encode()
    if damage:
        raw = raw[: damage[0]] + damage[1] + raw[damage[0] + 1 :]
    try:
        said = repr(body_type.read(raw).to_prompts())
    except InvalidRequest as error:
        said = str(error)
    assert said.encode()


@pytest.mark.parametrize(
    "parse",
    [
        units.parse_size,
        units.parse_seconds,
        flags.parse_address,
        flags.parse_host_or_address,
        flags.parse_secret,
        parse_origin,
        CpuList.parse,
    ],
)
@given(
    words=st.lists(st.sampled_from([*'019.-,:[]"kGBes ²é', "iB", "ms", "inf", "http://", "999"]))
)
def test_a_flag_is_refused_or_survives_the_way_to_a_child(parse, words):
    try:
        value = parse("".join(words[:6]))
    except ValueError as error:
        assert "expected" in str(error)
    else:
        assert parse(str(value)) == value


near_keys = st.sampled_from(["", "k", "key", "keyy", "KEY", "key,key", "key\0"])


@given(st.sampled_from(["Bearer ", "bearer  ", "Bearer", "Basic ", ""]), near_keys, near_keys)
def test_only_the_whole_key_passes(scheme, bearer, other):
    presented = (bearer if scheme.lower().startswith("bearer ") else "") or other
    headers = {"authorization": scheme + bearer, "x-api-key": other}
    assert AcceptedKeys(["key"], "").admit(headers) == (presented == "key")


@given(header=st.dictionaries(texts, st.fixed_dictionaries({"data_offsets": values})) | values)
def test_a_damaged_weight_file_cannot_stop_a_router(tmp_path_factory, header):
    folder, text = tmp_path_factory.getbasetemp(), json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    assert len(sample_digest(Checkpoint(folder))) in (0, 32)
