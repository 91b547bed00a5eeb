"""What `serve` asks of its own router, over HTTP as any client would."""

import http.client
import io
import json
import os
import shlex
import ssl
import wave
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import httpx

from kvrelay.internal.checkpoint.task import Task
from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.sockets import address_to_reach
from router.settings import RouterSettings

_JSON = "application/json"
_FAILURES = (OSError, http.client.HTTPException, json.JSONDecodeError)
_EXAMPLES: dict[Task, dict[str, dict[str, Any]]] = {
    # A model without a chat template refuses the first.
    "generate": {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
        "/v1/completions": {"prompt": "The sky is blue because"},
    },
    "embed": {"/v1/embeddings": {"input": "Why is the sky blue?"}},
    "score": {"/v1/rerank": {"query": "Sky?", "documents": ["It is blue.", "Grass is green."]}},
}


@dataclass(frozen=True)
class RouterClient:
    settings: RouterSettings

    @property
    def url(self) -> str:
        return f"{'https' if self.settings.ssl_certfile else 'http'}://{self._address}"

    def warm_up(self, name: str, task: Task) -> str:
        """Sends a real request, and returns a curl command for the same, streamed if it can be."""
        if task == "transcribe":
            return self._warm_up_speech(name)
        brief, streamed = ({"max_tokens": 2}, {"stream": True}) if task == "generate" else ({}, {})
        for path, example in _EXAMPLES[task].items():
            body = {"model": name, **example}
            status, reply = self._post(path, json.dumps(body | brief).encode(), _JSON)
            # --ttft-slo may be too tight even for this.
            if status in (http.HTTPStatus.OK, http.HTTPStatus.TOO_MANY_REQUESTS):
                data = json.dumps(body | streamed)
                return self._curl("-N", self.url + path, "-H", f"content-type: {_JSON}", "-d", data)
            if status >= http.HTTPStatus.INTERNAL_SERVER_ERROR:
                break
        raise SetupError(f"The warm-up request failed: {reply['error']['message']}")

    def _warm_up_speech(self, name: str) -> str:
        path = "/v1/audio/transcriptions"
        form = httpx.Request("POST", self.url, data={"model": name}, files={"file": _beep()})
        status, reply = self._post(path, form.read(), form.headers["content-type"])
        if status != http.HTTPStatus.OK:
            raise SetupError(f"The warm-up request failed: {reply['error']['message']}")
        return self._curl(self.url + path, "-F", f"model={name}", "-F", "file=@talk.mp3")

    @property
    def _address(self) -> str:
        return address_to_reach(self.settings.host, self.settings.port)

    def _curl(self, *arguments: str) -> str:
        line = shlex.join(["curl", *arguments])
        if keys := self.settings.api_key:
            key = "$KVRELAY_API_KEY" if os.getenv("KVRELAY_API_KEY") in keys else "YOUR_KEY"
            line += f' -H "authorization: Bearer {key}"'
        return line + (" --insecure" if self.settings.ssl_certfile else "")

    def _connect(self) -> http.client.HTTPConnection:
        # http.client ignores proxy variables, which must not apply here.
        if not self.settings.ssl_certfile:
            return http.client.HTTPConnection(self._address)
        # The server is a child of this process, and its certificate is for its public name.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return http.client.HTTPSConnection(self._address, context=context)

    def _post(self, path: str, body: bytes, content_type: str) -> tuple[int, Any]:
        headers = {"content-type": content_type}
        if keys := self.settings.api_key:
            headers["authorization"] = f"Bearer {keys[0]}"
        try:
            with closing(self._connect()) as connection:
                connection.request("POST", path, body, headers)
                reply = connection.getresponse()
                return reply.status, json.load(reply)
        except _FAILURES as error:
            raise SetupError(f"The warm-up request failed: {error}") from error


def _beep() -> bytes:
    """Returns a WAV file of half a second. Silence would never reach the nodes."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes([96, 128, 160, 128] * 200 + [128] * 3200))
    return file.getvalue()
