"""`max_tokens: 0` has a prompt computed, and nothing generated."""

import pytest

from router.requests.options import LOWEST_PRIORITY

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/completions", {"prompt": "Hi"}, ['"text":""', '"length"', '"completion_tokens":0']),
        ("/v1/chat/completions", {"messages": HELLO}, ['"length"', '"completion_tokens":0']),
        (
            "/v1/messages",
            {"messages": HELLO},
            ['"text":""', '"max_tokens"', '"output_tokens":0'],
        ),
    ],
)
async def test_it_is_answered_with_no_text_and_goes_last(rig, node, path, body, expected):
    for more in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
        reply = await rig.http.post(path, json=body | more | {"max_tokens": 0})
        assert all(part in reply.text.replace(" ", "") for part in expected), reply.text
    await rig.http.post(path, json=body | {"max_tokens": 0, "priority": 3})
    assert [call.request.priority for call in node.calls] == [LOWEST_PRIORITY, LOWEST_PRIORITY, 3]


async def test_scoring_keeps_its_priority_and_only_warming_is_spared_the_slo(rig):
    node = await rig.add("decode")
    await rig.start(ttft_slo=1e-9)
    body = {"prompt": "Hi", "max_tokens": 0}
    statuses = [
        (await rig.http.post("/v1/completions", json=body | more)).status_code
        for more in ({}, {"echo": True}, {"priority": 0})
    ]
    assert (statuses, len(node.calls)) == ([200, 429, 429], 1)
