apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [embed.yaml, rerank.yaml, service.yaml]
components: [../../every-pod]
labels:
  - pairs: {app.kubernetes.io/name: kvrelay, app.kubernetes.io/component: encoder}
    includeSelectors: true
