apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-router
spec:
  template:
    spec:
      containers:
        - name: kvrelay
          args:
            - router
            - $(KVRELAY_MODEL)
            - $(EMBED_MODEL)
            - $(RERANK_MODEL)
            - --prefill=kvrelay-prefill:7100
            - --prefill=kvrelay-encoder:7100
            - --decode=kvrelay-decode:7200
