# Adds a model that embeds and one that reranks. Each runs on prefill nodes of its own.
x-embed: &embed ${EMBED_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
x-rerank: &rerank ${RERANK_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}

services:
  embed:
    extends: {file: compose.yaml, service: prefill}
    command: [prefill, --port=7100, --max-model-len=auto, *embed]

  rerank:
    extends: {file: compose.yaml, service: prefill}
    command: [prefill, --port=7100, --max-model-len=auto, *rerank]

  router:
    command: [router, "${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", *embed, *rerank]
    depends_on:
      embed: {condition: service_started}
      rerank: {condition: service_started}
    environment:
      KVRELAY_PREFILL: prefill:7100,embed:7100,rerank:7100
