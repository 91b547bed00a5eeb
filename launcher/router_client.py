"""What `serve` asks of its own router, over HTTP as any client would."""

import http.client
import json
import shlex
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from kvrelay.internal.errors import SetupError
from kvrelay.internal.rpc import join_address

_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_MESH_TIMEOUT_SECONDS = 2
_FAILURES = (OSError, http.client.HTTPException, json.JSONDecodeError)
# A model without a chat template refuses the first.
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    "/v1/completions": {"prompt": "The sky is blue because"},
}


@dataclass(frozen=True)
class RouterClient:
    host: str  # that the router listens on
    port: int
    model: str

    @property
    def url(self) -> str:
        return f"http://{self._address}"

    def ready_nodes(self) -> set[str]:
        """Their addresses. Empty while the router itself is starting."""
        try:
            _, mesh = self._call("GET", "/mesh", timeout=_MESH_TIMEOUT_SECONDS)
        except _FAILURES:
            return set()
        return {node["address"] for node in mesh.get("nodes", ()) if node["state"] == "ready"}

    def warm_up(self) -> str:
        """Sends a real request, and returns a curl command that streams the same."""
        for path, example in _EXAMPLES.items():
            body = {"model": self.model, **example}
            try:
                status, reply = self._call("POST", path, body | {"max_tokens": 2})
            except _FAILURES as error:
                raise SetupError(f"The warm-up request failed: {error}") from error
            # --ttft-slo may be too tight even for this.
            if status in (http.HTTPStatus.OK, http.HTTPStatus.TOO_MANY_REQUESTS):
                return self._curl(path, body | {"stream": True})
            if status >= http.HTTPStatus.INTERNAL_SERVER_ERROR:
                break
        raise SetupError(f"The warm-up request failed: {reply['error']['message']}")

    @property
    def _address(self) -> str:
        return join_address(_LOOPBACK_OF_WILDCARD.get(self.host, self.host), self.port)

    def _curl(self, path: str, body: dict[str, Any]) -> str:
        header = "content-type: application/json"
        return shlex.join(["curl", "-N", self.url + path, "-H", header, "-d", json.dumps(body)])

    def _call(
        self, method: str, path: str, body: object = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        # http.client ignores proxy variables, which must not apply here.
        with closing(http.client.HTTPConnection(self._address, timeout=timeout)) as connection:
            content = json.dumps(body) if body else None
            connection.request(method, path, content, {"content-type": "application/json"})
            reply = connection.getresponse()
            return reply.status, json.load(reply)
