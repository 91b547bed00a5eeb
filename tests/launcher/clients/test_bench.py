import json
from collections import Counter

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.internal.net.http_server import serve_http
from launcher.clients.bench.outcome import Outcome, Targets, summarise
from launcher.clients.bench.plot import plot
from launcher.clients.bench.workload import plan
from launcher.clients.settings import BenchSettings
from tests.launcher.clients.conftest import kvrelay

QUICK = "--request-rate=inf", "--num-prompts=5", "--document-tokens=400", "--max-tokens=6"


async def test_a_run_on_a_mesh_writes_its_figures_its_advice_and_no_key(rig, tmp_path):
    node = await rig.add("decode")
    await rig.start(api_key=("sesame",))
    flags = "--api-key=sesame", "--ttft-slo=60", "--gap-slo=60", f"--output={tmp_path}/run"
    ran = await kvrelay("bench", rig.endpoints.url, *QUICK, *flags)
    text = (tmp_path / "run.json").read_text()
    result = json.loads(text)
    assert ran.status == 0
    assert "Served 5 of 5" in ran.out
    assert (result["format_version"], result["advice"]["bottleneck"]) == (1, "none")
    sent = sorted(len(call.request.prompt_token_ids) for call in node.calls[1:])
    assert sorted(each["prompt_tokens"] for each in result["requests"]) == sent
    assert 400 < result["by_kind"]["rag"]["prompt_tokens"] < 500
    assert "sesame" not in text
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


async def test_another_server_gets_no_advice_and_its_cut_streams_count_as_failed(tmp_path):
    async def answer(request):
        """With no usage, and with its lines ended as some servers end them."""
        long = len(await request.body()) > 2400
        choices = [{"delta": {"content": "a\u2028"}}] * 3 + [{"finish_reason": "stop"}] * (not long)
        events = (json.dumps({"choices": [choice]}, ensure_ascii=False) for choice in choices)
        return Response("".join(f"data:{event}\r\n\r\n" for event in events))

    app = Starlette(routes=[Route("/v1/chat/completions", answer, methods=["POST"])])
    async with serve_http(app, "127.0.0.1", 0) as server:
        flags = "--model=m", "--document-tokens=900", f"--output={tmp_path}/run"
        await kvrelay("bench", server.url, *QUICK, *flags)
    result = json.loads((tmp_path / "run.json").read_text())
    assert result["advice"] is None
    assert [each["output_tokens"] for each in result["requests"] if not each["error"]] == [3] * 4
    assert result["all"]["errors"] == {"The stream ended before the answer did.": 1}


def test_goodput_counts_only_requests_within_both_targets():
    def outcome(*arrivals, **more):
        return Outcome(kind="chat", sent=1, arrivals=arrivals, output_tokens=len(arrivals), **more)

    good, late, slow = outcome(2, 2.1, 2.2), outcome(4, 4.1, 4.2), outcome(2, 2.1, 3.1)
    figures = summarise([good, late, slow, outcome(2, error="cut")], 10, Targets(2, 0.2))
    assert (figures["served"], figures["goodput_per_second"]) == (3, 0.1)
    assert figures["output_tokens_per_second"] == 0.9
    assert figures["ttft_seconds"] == pytest.approx({"p50": 1, "p90": 2.6, "p99": 2.96, "max": 3})
    assert figures["gap_seconds"]["max"] == pytest.approx(1)


@pytest.mark.parametrize("ttfts", [(0.6, 0.9), (0.97, 0.98), (0.02, 300)])
def test_the_picture_labels_times_as_plain_numbers(ttfts):
    outcomes = [Outcome(kind="chat", sent=0, arrivals=[ttft, ttft + 0.06]) for ttft in ttfts]
    figure = plot(outcomes, Targets(1, 0.1), "title")
    figure.draw_without_rendering()
    for axes in figure.axes:
        low, high = axes.get_ylim()
        labels = [label.get_text() for label in axes.get_yticklabels(which="both")]
        assert len([label for label in labels if label and low <= float(label) <= high]) >= 2


def test_a_load_has_its_rate_and_its_mix_and_asks_again_about_documents():
    settings = BenchSettings(request_rate=4, num_prompts=1500, document_tokens=20)
    requests = plan(settings, seed=1)
    assert requests == plan(settings, seed=1) != plan(settings, seed=2)
    assert requests[-1].due_seconds == pytest.approx(1500 / 4, rel=0.1)
    documents = Counter(each.prompt.partition("\n")[0] for each in requests if each.kind == "rag")
    assert list(documents.values()) == [3] * 100
