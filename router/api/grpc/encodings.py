"""The messages of Embed and Rerank, to and from the router's own types."""

from kvrelay.v1 import inference_pb2 as pb
from router.answers.encoding import Encoding, ranking
from router.api.grpc.messages import set_fields
from router.api.grpc.wire import parse
from router.mesh.dispatch.encode import Rows
from router.requests.encoding import EmbedOptions, RerankOptions


def read_embed(raw: bytes) -> EmbedOptions:
    request = parse(pb.EmbedRequest, raw)
    inputs = [list(i.tokens.ids) if i.HasField("tokens") else i.text for i in request.inputs]
    return EmbedOptions.parse(set_fields(request) | {"input": inputs})


def read_rerank(raw: bytes) -> RerankOptions:
    request = parse(pb.RerankRequest, raw)
    texts = {"query": request.query, "documents": list(request.documents)}
    return RerankOptions.parse(set_fields(request) | texts)


def write_reply(encoding: Encoding, rows: Rows) -> bytes:
    options = encoding.options
    usage = pb.Usage(prompt_tokens=encoding.prompt_tokens)
    if not isinstance(options, RerankOptions):
        embeddings = [pb.Embedding(values=row.tolist()) for row in rows]
        return pb.EmbedResponse(embeddings=embeddings, usage=usage).SerializeToString()
    response = pb.RerankResponse(usage=usage)
    for index, score in ranking(rows, options.top_n):
        document = options.documents[index] if options.return_documents else ""
        response.results.add(index=index, relevance_score=score, document=document)
    return response.SerializeToString()
