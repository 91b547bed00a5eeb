"""The OpenAPI description. FastAPI cannot see the bodies, which are read by hand."""

from collections.abc import Mapping, Sequence

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from router.requests.schema import Json, Schema

_REFUSAL = {"description": "The request is refused, and the body's `error` says why."}

Bodies = Mapping[str, Sequence[type[Schema]]]  # the kinds of body that each path takes


def describe(app: FastAPI, json_bodies: Bodies, forms: Bodies) -> Json:
    """Returns the app's description."""
    bodies = {**json_bodies, **forms}
    description = get_openapi(title=app.title, version=app.version, routes=app.routes)
    references, definitions = models_json_schema(
        [(body, "validation") for kinds in bodies.values() for body in kinds],
        ref_template="#/components/schemas/{model}",
    )
    description["components"] = {
        "schemas": definitions["$defs"],
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    description["security"] = [{}, {"key": []}]
    for path, kinds in bodies.items():
        schemas = [references[body, "validation"] for body in kinds]
        content = {"schema": schemas[0] if len(schemas) == 1 else {"anyOf": schemas}}
        operation = description["paths"][path]["post"]
        content_type = "multipart/form-data" if path in forms else "application/json"
        operation["requestBody"] = {"required": True, "content": {content_type: content}}
        operation["responses"]["4XX"] = _REFUSAL
    return description
