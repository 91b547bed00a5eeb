# A mesh for one model. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [router.yaml, prefill.yaml, decode.yaml]
labels:
  - pairs: {app.kubernetes.io/name: kvrelay}
    includeSelectors: true
components: [../every-pod]
# Any KVRELAY_* variable. A change rolls the pods.
configMapGenerator:
  - name: kvrelay
    literals:
      - KVRELAY_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - KVRELAY_LOG_FORMAT=json
