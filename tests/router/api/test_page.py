"""The page's files, and what /mesh has for it. tests/page runs it in a browser."""

import asyncio
import re
from urllib.parse import urljoin

from router.api.http.page.routes import FILES
from router.telemetry.activity import WINDOW_SECONDS, Activity
from tests.router.conftest import refusal
from tests.support.scripted import until


async def linked_files(http):
    """Fetches both pages, and every file that they lead to."""
    replies = {}
    paths = ["/", "/docs"]
    while paths:
        path = paths.pop()
        if path not in replies:
            replies[path] = await http.get(path)
            links = re.findall(r'(?:src=|href=|from )"(static/.+?|\..+?\.js)"', replies[path].text)
            paths += [urljoin(path, link) for link in links]
    return replies


async def test_every_file_is_used_and_needs_no_key(rig):
    await rig.add("decode")
    await rig.start(api_key=("key",))
    refusal(await rig.http.get("/static/routes.py"), 404)
    del rig.http.headers["authorization"]
    replies = await linked_files(rig.http)
    assert dict.fromkeys(FILES, 200) == {p: reply.status_code for p, reply in replies.items()}
    for reply in replies.values():
        policy = reply.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    assert replies["/static/main.js"].headers["content-type"].startswith("text/javascript")

    held = {"if-none-match": replies["/"].headers["etag"]}
    assert [(await rig.http.get(p, headers=held)).status_code for p in ("/", "/docs")] == [304, 200]
    refusal(await rig.http.get("/static/routes.py"), 401)


async def test_the_mesh_follows_a_request_along_its_route(rig):
    prefill, decode = await rig.add("prefill"), await rig.add("decode")
    await rig.start(disaggregate="always")
    may_go_on = asyncio.Semaphore(0)

    async def script(call):
        await may_go_on.acquire()
        await call.emit(1)
        await may_go_on.acquire()
        await call.finish()

    async def model():
        return (await rig.http.get("/mesh")).json()["models"][0]

    async def all_tokens_are_counted():
        return sum(each["output_tokens"] for each in (await model())["timeline"]) == len(rig.answer)

    decode.scripts = [script]
    request = asyncio.create_task(rig.complete(list(range(100))))
    [call] = await until(lambda: decode.calls)
    route = {"prefill": [prefill.address]}
    await rig.sees(decode, routes=[route | {"prompts": [call.request.request_id], "streams": 0}])
    may_go_on.release()
    await rig.sees(decode, routes=[route | {"prompts": [], "streams": 1}])
    may_go_on.release()
    predicted_ms = float((await request).headers["x-kvrelay-predicted-ttft-ms"])
    await rig.sees(decode, routes=[])

    [first] = (await model())["first_tokens"]
    assert (first["prefill"], first["decode"]) == ([prefill.address], decode.address)
    assert abs(1000 * first["predicted_ttft_seconds"] - predicted_ms) <= 1
    await until(all_tokens_are_counted)


def test_a_timeline_has_the_whole_seconds_of_its_window():
    now = 10.2
    activity = Activity(lambda: now)
    activity.add_prompt_tokens(50)
    activity.add_output_tokens(1, None)
    now = 12.5
    activity.add_output_tokens(3, 0.75)
    activity.add_output_tokens(1, 0.25)
    assert [tuple(each.values()) for each in activity.timeline()] == [(2, 50, 1, None, None)]
    now = 11 + WINDOW_SECONDS
    assert [tuple(each.values()) for each in activity.timeline()] == [(119, 0, 4, 0.25, 0.75)]
