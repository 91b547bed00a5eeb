"""What `serve` asks of its own router, over HTTP as any client would."""

import http.client
import json
import os
import shlex
import ssl
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.sockets import join_address
from router.settings import RouterSettings

_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_MESH_TIMEOUT_SECONDS = 2
_FAILURES = (OSError, http.client.HTTPException, json.JSONDecodeError)
# A model without a chat template refuses the first.
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    "/v1/completions": {"prompt": "The sky is blue because"},
}


class NodeState(NamedTuple):
    role: str
    address: str
    ready: bool
    reason: str  # why it is down

    @property
    def refusal(self) -> str | None:
        """Says why the router refuses this node, if it does."""
        if not self.reason.startswith("refused"):
            return None
        return f"The {self.role} node {self.address} is {self.reason}"


@dataclass(frozen=True)
class RouterClient:
    settings: RouterSettings

    @property
    def url(self) -> str:
        return f"{'https' if self.settings.ssl_certfile else 'http'}://{self._address}"

    def nodes(self) -> list[NodeState]:
        """Returns how the router sees its nodes. There are none while it is starting."""
        try:
            _, mesh = self._call("GET", "/mesh", timeout=_MESH_TIMEOUT_SECONDS)
        except _FAILURES:
            return []
        return [
            NodeState(node["role"], node["address"], node["state"] == "ready", node["reason"] or "")
            for node in mesh.get("nodes", ())
        ]

    def warm_up(self) -> str:
        """Sends a real request, and returns a curl command that streams the same."""
        for path, example in _EXAMPLES.items():
            body = {"model": self.settings.model_name, **example}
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
        host = self.settings.host
        return join_address(_LOOPBACK_OF_WILDCARD.get(host, host), self.settings.port)

    def _curl(self, path: str, body: dict[str, Any]) -> str:
        header = "content-type: application/json"
        line = shlex.join(["curl", "-N", self.url + path, "-H", header, "-d", json.dumps(body)])
        if keys := self.settings.api_key:
            key = "$KVRELAY_API_KEY" if os.getenv("KVRELAY_API_KEY") in keys else "YOUR_KEY"
            line += f' -H "authorization: Bearer {key}"'
        return line + (" --insecure" if self.settings.ssl_certfile else "")

    def _connect(self, timeout: float | None) -> http.client.HTTPConnection:
        # http.client ignores proxy variables, which must not apply here.
        if not self.settings.ssl_certfile:
            return http.client.HTTPConnection(self._address, timeout=timeout)
        # The server is a child of this process, and its certificate is for its public name.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return http.client.HTTPSConnection(self._address, timeout=timeout, context=context)

    def _call(
        self, method: str, path: str, body: object = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        headers = {"content-type": "application/json"}
        if keys := self.settings.api_key:
            headers["authorization"] = f"Bearer {keys[0]}"
        with closing(self._connect(timeout)) as connection:
            connection.request(method, path, json.dumps(body) if body else None, headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply)
