# Adds a model that embeds and one that reranks. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [encoders]
configMapGenerator:
  - name: kvrelay
    behavior: merge
    literals:
      - EMBED_MODEL=sentence-transformers/all-MiniLM-L6-v2
      - RERANK_MODEL=cross-encoder/ms-marco-MiniLM-L6-v2
patches:
  - path: router-patch.yaml
