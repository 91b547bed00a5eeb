"""A container's health check, for a `router` or a `node`.

It uses the standard library alone, and so takes only milliseconds from cores that a node is using.
"""

import http.client
import os
import ssl
import sys


def connect(role: str) -> http.client.HTTPConnection:
    if role == "node":
        return http.client.HTTPConnection("127.0.0.1", int(os.environ["KVRELAY_METRICS_PORT"]))
    port = int(os.getenv("KVRELAY_PORT") or 8000)
    if not os.getenv("KVRELAY_SSL_CERTFILE"):
        return http.client.HTTPConnection("127.0.0.1", port)
    # The certificate is for the router's public name.
    return http.client.HTTPSConnection("127.0.0.1", port, context=ssl._create_unverified_context())


if __name__ == "__main__":
    server = connect(sys.argv[1])
    server.request("GET", "/health")
    sys.exit(server.getresponse().status != 200)
