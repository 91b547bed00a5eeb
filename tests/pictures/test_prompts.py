"""From a chat with pictures to its tokens and pixels, against transformers' processor."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvrelay.internal.checkpoint.adapters import Adapter
from router.errors import ContextExceeded, InvalidRequest
from router.model.chat.template import ChatTemplate
from router.model.preprocessing import validate
from router.requests.options import Options
from router.requests.request import Arrival
from tests.pictures.harness import Oracle, as_chat, load_router_model, noise, user

WIDE, TALL = noise(200, 60), noise(50, 170, seed=1)
SHAPES = [(1, 1), (64, 64), (65, 192), (300, 100), (301, 101), (97, 1000), (3000, 2), (640, 480)]
STRINGS_ONLY = "{% for m in messages %}[{{ m.role + ':' + m.content }}]{% endfor %}"
PARTS_ONLY = (
    "{% for m in messages %}[{% for p in m.content %}"
    "{{ '(<image>)' if p.type == 'image' else p.text }}{% endfor %}]{% endfor %}"
)


def assert_same_inputs(model, oracle, size):
    image = noise(*size)
    messages = [user(image, "What?")]
    theirs = oracle.inputs(messages)
    assert model.encode(as_chat(messages)) == theirs.input_ids[0].tolist()
    pixels = torch.from_numpy(model.pictures.processor.pixels(image))
    torch.testing.assert_close(pixels, theirs.pixel_values[0], atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", SHAPES, ids=str)
def test_a_picture_of_any_shape_gets_transformers_tokens_and_pixels(model, oracle, size):
    assert_same_inputs(model, oracle, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"do_image_splitting": False},
        {"do_resize": False, "resample": 3},
        {"size": {"longest_edge": 150}, "image_mean": [0.1, 0.2, 0.3], "rescale_factor": 0.01},
        {"size": {"longest_edge": 40}, "do_normalize": False},
    ],
    ids=str,
)
def test_preprocessing_follows_the_checkpoint(tiny_smolvlm, model, tmp_path, changes):
    folder = shutil.copytree(tiny_smolvlm, tmp_path / "changed")
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    changed, oracle = load_router_model(folder), Oracle(folder)
    for size in ((50, 170), (130, 70), (30, 20)):
        assert_same_inputs(changed, oracle, size)
    chat = as_chat([user(WIDE)])
    ours, theirs = (each.encode_with_pictures(chat).pictures[0] for each in (changed, model))
    assert ours.digest != theirs.digest


def test_pictures_keep_their_places_in_a_conversation(model, oracle):
    messages = [
        user("Be brief.", role="system"),
        user("Compare", WIDE, "with", TALL, WIDE),
        user("They differ.", role="assistant"),
        user(TALL, "And this?"),
    ]
    token_ids, pictures = model.encode_with_pictures(as_chat(messages))
    assert token_ids == oracle.inputs(messages).input_ids[0].tolist()
    assert [each.width for each in pictures] == [200, 50, 200, 50]
    feature = model.tokenizer.token_id("<image>")
    spans = [token_ids[each.positions.begin : each.positions.end] for each in pictures]
    assert all(span[0] == span[-1] == feature for span in spans)
    assert sum(span.count(feature) for span in spans) == token_ids.count(feature)


@pytest.mark.parametrize("role", ["user", "system"])
@pytest.mark.parametrize("trusting", [False, True])
def test_text_that_spells_a_placeholder_stays_text(model, role, trusting):
    model = replace(model, control_tokens=None) if trusting else model
    feature = model.tokenizer.token_id("<image>")
    plain = model.encode(as_chat([user(WIDE)]))
    token_ids = model.encode(as_chat([user("An <image> tag.", role=role), user(WIDE)]))
    assert token_ids.count(feature) == plain.count(feature)
    assert "An <image> tag." in model.decode(token_ids)


def test_so_it_does_without_any_picture(model):
    token_ids = model.encode(as_chat([user("An <image> tag.")]))
    assert model.tokenizer.token_id("<image>") not in token_ids


@pytest.mark.parametrize(
    ("source", "expected"),
    [(STRINGS_ONLY, "[user:aPb][assistant:c][user:Pd]"), (PARTS_ONLY, "[a(P)b][c][(P)d]")],
)
def test_a_template_gets_the_form_of_content_that_it_takes(model, source, expected):
    model = replace(model, template=ChatTemplate(source, {}, "<image>"))
    chat = as_chat([user("a", WIDE, "b"), user("c", role="assistant"), user(WIDE, "d")])
    picture = model.pictures.processor.layout(*WIDE.size).text
    assert model.decode(model.encode(chat)).replace(picture, "P") == expected


def test_a_tools_picture_reaches_the_prompt(model):
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    calling = user(role="assistant") | {"tool_calls": [call]}
    result = user("Seen:", TALL, role="tool") | {"tool_call_id": "a"}
    encoded = model.encode_with_pictures(as_chat([user(WIDE, "Look."), calling, result]))
    assert [each.width for each in encoded.pictures] == [200, 50]


def test_a_template_that_would_lose_a_picture_is_refused(model):
    first_only = PARTS_ONLY.replace(
        "if p.type == 'image'", "if p.type == 'image' and loop.index < 3"
    )
    model = replace(model, template=ChatTemplate(first_only, {}, "<image>"))
    with pytest.raises(InvalidRequest, match="1 placeholders for 2 pictures"):
        model.encode(as_chat([user(WIDE, "and", TALL)]))


def validated(model, messages, /, limit=8192, **options):
    return validate(model, Arrival(), as_chat(messages), Options.parse(options), limit)


def test_truncating_drops_a_picture_whole(model):
    messages = [user(WIDE, "and", TALL, "?")]
    whole = validated(model, messages)
    first, second = (each.positions for each in whole.pictures)
    length = len(whole.prompt_token_ids)
    cut = validated(model, messages, truncate_prompt_tokens=length - first.end + 5)
    assert cut.prompt_token_ids == whole.prompt_token_ids[first.end :]
    [kept] = cut.pictures
    assert (kept.width, kept.positions.begin) == (50, second.begin - first.end)


def test_what_cannot_be_served_is_refused(model):
    with pytest.raises(ContextExceeded, match="The pictures alone take 64"):
        validated(model, [user(WIDE)], limit=50)
    with pytest.raises(InvalidRequest, match="has no logprobs"):
        validated(model, [user(WIDE)], echo=True, top_logprobs=1)


def test_an_adapter_of_the_tower_serves_no_picture(model):
    def with_adapter_of(module):
        return replace(model, adapters={"a": Adapter("a", "", Path(), {module: None}, "digest")})

    of_text = with_adapter_of("model.text_model.layers.0.self_attn.q_proj")
    assert validated(of_text, [user(WIDE)], model="a").adapter == "digest"
    of_tower = with_adapter_of("model.vision_model.encoder.layers.0.self_attn.q_proj")
    validated(of_tower, [user("Hello")], model="a")
    with pytest.raises(InvalidRequest, match="changes the vision tower"):
        validated(of_tower, [user(WIDE)], model="a")
