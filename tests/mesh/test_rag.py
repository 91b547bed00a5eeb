"""A chat model, an embedder and a reranker behind one URL, with real weights."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.conftest import EMBEDDER, RERANKER
from tests.support.models.checkpoints import SMOLLM2
from tests.support.paths import ROOT
from tests.support.serve import serve
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

NOTES = {
    "lighthouse.txt": "The lighthouse at Skarn is painted green.\n\nIts keeper is called Marta.",
    "ferry.txt": "The ferry to Skarn leaves at noon.\n\nTickets cost nine crowns.",
    "bakery.txt": "The bakery sells rye bread.\n\nIts door is painted red.",
}


@pytest.fixture(scope="module")
def mesh():
    with serve(SMOLLM2, EMBEDDER, RERANKER) as mesh:
        yield mesh


def test_the_example_answers_from_the_right_passage(mesh, tmp_path):
    for name, text in NOTES.items():
        (tmp_path / name).write_text(text)
    question = "What colour is the lighthouse?"
    command = [sys.executable, ROOT / "examples/rag.py", question, *NOTES, "--url", mesh.url]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    sources, answer = output.split("\n\n", 1)
    assert sources.startswith("lighthouse.txt: The lighthouse at Skarn is painted green.")
    assert "green" in answer.lower()


def test_a_query_overtakes_an_ingest(mesh):
    def embed(texts):
        mesh.http.post("/v1/embeddings", json={"input": texts}).raise_for_status()

    def computed():
        return sum(node["computed_tokens"] for node in mesh.nodes())

    before = computed()
    with ThreadPoolExecutor(1) as pool:
        ingest = pool.submit(embed, ["word " * 198] * 400)
        wait_for(lambda: computed() > before)
        embed(["Where is it?"])
        assert not ingest.done()
        ingest.result()
