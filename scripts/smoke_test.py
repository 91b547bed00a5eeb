"""Uses each of the wheel's libraries and pages once, with the kvrelay beside this Python."""

import io
import json
import re
import subprocess
import tempfile
from urllib.parse import urljoin

import av
import httpx
import numpy as np
from deployment.checking import require
from installed import ROOT, environment, serving
from PIL import Image

MODELS = ["HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"]
FLAGS = ["--disaggregate=always", '--mm-processor-kwargs={"do_image_splitting": false}']  # one tile
RECORDING_SECONDS = 2


def kvrelay(*words: str) -> str:
    return subprocess.check_output(["kvrelay", *words], env=environment(), input="", text=True)


def ask_about(http: httpx.Client, file: str, question: str) -> str:
    flags = f"--file={file}", "--temperature=0", "--max-tokens=32"
    return kvrelay("chat", str(http.base_url), question, *flags).strip()


def check_pdf(http: httpx.Client) -> None:
    pdf = ROOT / "examples/documents/ferry.pdf"
    answer = ask_about(http, str(pdf), "When does the ferry leave?")
    require("noon" in answer.lower(), f"a PDF is read: {answer}")


def check_picture(http: httpx.Client) -> None:
    with tempfile.NamedTemporaryFile(suffix=".webp") as file:
        Image.new("RGB", (400, 300), "red").save(file.name)
        answer = ask_about(http, file.name, "What color is this picture?")
    require("red" in answer.lower(), f"a picture is seen: {answer}")


def check_recording(http: httpx.Client) -> None:
    """Sends a tone in stereo, which must be decoded and resampled for its length to be known."""
    rate = 48_000
    tone = np.sin(np.arange(RECORDING_SECONDS * rate, dtype=np.float32) / 20) / 4
    frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), format="fltp", layout="stereo")
    frame.sample_rate = rate
    with av.open(file := io.BytesIO(), "w", format="mp3") as container:
        stream = container.add_stream("mp3", rate=rate)
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    reply = http.post(
        "/v1/audio/transcriptions",
        files={"file": ("tone.mp3", file.getvalue())},
        data={"response_format": "verbose_json"},
    )
    seconds = reply.raise_for_status().json()["duration"]
    require(abs(seconds - RECORDING_SECONDS) < 0.1, f"a recording of {seconds} s is decoded")


def check_grammar(http: httpx.Client) -> None:
    """Without the schema, the model would give neither JSON nor one of these cities."""
    cities = ["Tromsø", "Lima"]
    schema = {
        "type": "object",
        "properties": {"city": {"enum": cities}},
        "required": ["city"],
        "additionalProperties": False,
    }
    body = {
        "messages": [{"role": "user", "content": "Name a city."}],
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }
    reply = http.post("/v1/chat/completions", json=body).raise_for_status()
    answer = json.loads(reply.json()["choices"][0]["message"]["content"])
    require(answer in [{"city": city} for city in cities], f"a schema is followed: {answer}")


def check_pages(http: httpx.Client) -> None:
    """Fetches the pages, the files that they name, and the modules that those import."""
    waiting = ["/", "/docs", "/openapi.json"]
    fetched = set()
    while waiting:
        path = waiting.pop()
        fetched.add(path)
        text = http.get(path).raise_for_status().text
        links = re.findall(r'(?:src=|href=|from )"((?:static|\.\.?)/[^"]+)"', text)
        waiting += {urljoin(path, link) for link in links} - fetched
    suffixes = {path.rpartition(".")[2] for path in fetched}
    require({"js", "css"} <= suffixes, f"the pages are served, with {len(fetched)} files in all")


def check_kernels(http: httpx.Client) -> None:
    kernels = {node["kernels"] for node in http.get("/mesh").json()["nodes"]}
    require(kernels and all(kernels) and "reference" not in kernels, f"the kernels are {kernels}")


def check_commands(http: httpx.Client) -> None:
    require("--max-model-len" in kvrelay("serve", "--help"), "the help is printed")
    with tempfile.NamedTemporaryFile("w") as config:
        print(f"port: {http.base_url.port}", file=config, flush=True)
        status = kvrelay("status", f"--config={config.name}")
    require("ready" in status, "the status is printed")


def main() -> None:
    with (
        serving(["kvrelay", "serve", *MODELS, *FLAGS]) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=None) as http,
    ):
        check_pages(http)
        check_kernels(http)
        check_commands(http)
        check_grammar(http)
        check_pdf(http)
        check_picture(http)
        check_recording(http)


if __name__ == "__main__":
    main()
