"""A container's health check, for a `router` or a `node`.

It uses the standard library alone, and so takes only milliseconds from cores that a node is using.
"""

import http.client
import os
import ssl
import sys


def connect(role: str) -> http.client.HTTPConnection:
    host = os.getenv("KVRELAY_HOST") or "0.0.0.0"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if role == "node":
        return http.client.HTTPConnection(host, int(os.environ["KVRELAY_METRICS_PORT"]))
    port = int(os.getenv("KVRELAY_PORT") or 8000)
    if not os.getenv("KVRELAY_SSL_CERTFILE"):
        return http.client.HTTPConnection(host, port)
    # The certificate is for the router's public name.
    return http.client.HTTPSConnection(host, port, context=ssl._create_unverified_context())


if __name__ == "__main__":
    server = connect(sys.argv[1])
    server.request("GET", "/health")
    sys.exit(server.getresponse().status != 200)
