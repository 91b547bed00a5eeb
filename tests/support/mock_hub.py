"""As much of Hugging Face's Hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_accepted"
_API = re.compile(r"/api/models/(\w+/[\w-]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/(\w+/[\w-]+)/(resolve)/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    """`repos` maps an id to its files. Those of the owner `gated` are listed, but need TOKEN."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.url = {}, f"http://127.0.0.1:{self.server_port}"
        self.fault = None  # a status for every reply, or "silent"
        self.sent_bytes = 0  # of files
        self._stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._stopped.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.fault == "silent":
            return self.server._stopped.wait()
        if self.server.fault:
            return self._reply(self.server.fault)
        path = unquote(urlsplit(self.path).path)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match[1] not in self.server.repos:
            return self._reply(401, error="RepoNotFound")
        repo, kind, revision, *name = match.groups()
        files = self.server.repos[repo]
        if revision not in (None, "main", COMMIT):
            return self._reply(404, error="RevisionNotFound")
        if kind == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": _etag(content)}
                for path, content in files.items()
            ]
            return self._reply(200, json.dumps(entries).encode())
        if kind != "resolve":
            info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self._reply(200, json.dumps(info).encode())
        authorization = self.headers["Authorization"]
        if repo.startswith("gated/") and authorization != f"Bearer {TOKEN}":
            return self._reply(403 if authorization else 401, error="GatedRepo")
        content = files[name[0]]
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            self.server.sent_bytes += len(content) * (self.command == "GET")
            return self._reply(200, content)
        first = int(wanted[1])
        part = content[first : int(wanted[2]) + 1]
        self.server.sent_bytes += len(part)
        place = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return self._reply(206, part, more={"Content-Range": place})

    do_HEAD = do_CONNECT = do_GET  # with a fault, it can play a proxy

    def _reply(self, status, content=b"", error=None, more=()):
        self.send_response(status)
        headers = {"Content-Length": len(content), "ETag": _etag(content), "X-Repo-Commit": COMMIT}
        headers.update(more)
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _etag(content):
    return hashlib.sha1(content).hexdigest()
