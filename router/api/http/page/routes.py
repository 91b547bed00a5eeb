"""Serves the files in static/. They are read once, so an upgrade cannot mix two releases."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",  # an attached picture is a data: URL
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # a browser asks whether its copy is still good
}

# By the path of their URL.
FILES = {"/": _STATIC / "index.html", "/docs": _STATIC / "docs.html"} | {
    f"/static/{file.relative_to(_STATIC)}": file
    for file in _STATIC.rglob("*")
    if file.suffix in (".css", ".js", ".svg")
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    contents = {path: file.read_bytes() for path, file in FILES.items()}

    async def send_file(request: Request) -> Response:
        path = request.scope["path"]
        if path not in contents:
            raise HTTPException(404)
        etag = f'"{hashlib.sha256(contents[path]).hexdigest()[:16]}"'
        headers = _HEADERS | {"etag": etag}
        if etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(contents[path], 200, headers, _MEDIA_TYPES[FILES[path].suffix])

    for route in ("/", "/docs", "/static/{name:path}"):
        routes.add_api_route(route, send_file, methods=["GET", "HEAD"])
    return routes
