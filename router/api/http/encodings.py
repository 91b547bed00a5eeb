"""The replies of the routes that embed or score: in OpenAI's, Cohere's and vLLM's forms."""

import base64
import time

from pydantic_core import to_json

from router.answers.encoding import Encoding, ranking
from router.api.http.base import unsupported
from router.mesh.dispatch.encode import Rows
from router.requests.encoding import EmbedOptions, EncodeOptions, RerankOptions
from router.requests.json_body import read_json
from router.requests.schema import Json


def read_body(body_type: type[EncodeOptions], raw: bytes) -> EncodeOptions:
    fields = read_json(raw)
    refused = unsupported.EMBEDDINGS if body_type is EmbedOptions else unsupported.PAIRS
    unsupported.refuse_unsupported(fields, refused)
    return body_type.parse(fields)


def write_reply(model_name: str, encoding: Encoding, rows: Rows) -> bytes:
    options = encoding.options
    tokens = encoding.prompt_tokens
    reply: Json = {
        "id": encoding.arrival.id,
        "model": model_name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    if isinstance(options, RerankOptions):
        return to_json(reply | {"results": _results(options, rows)})
    if isinstance(options, EmbedOptions):
        data = [_embedding(options, index, row) for index, row in enumerate(rows)]
    else:
        data = [_score(index, row) for index, row in enumerate(rows)]
    # Joined by hand: one call for all rows would keep the GIL from every stream until it ended.
    opening = to_json(reply | {"object": "list", "created": int(time.time())}).removesuffix(b"}")
    return b'%b,"data":[%b]}' % (opening, b",".join(data))


def _embedding(options: EmbedOptions, index: int, row: Rows) -> bytes:
    is_base64 = options.encoding_format == "base64"
    vector = base64.b64encode(row.astype("<f4").tobytes()) if is_base64 else row.tolist()
    return to_json({"object": "embedding", "index": index, "embedding": vector})


def _score(index: int, row: Rows) -> bytes:
    return to_json({"object": "score", "index": index, "score": row.item()})


def _results(options: RerankOptions, scores: Rows) -> list[Json]:
    results = []
    for index, score in ranking(scores, options.top_n):
        result: Json = {"index": index, "relevance_score": score}
        if options.return_documents:
            result["document"] = {"text": options.documents[index]}
        results.append(result)
    return results
