# Scales both kinds of node on their backlog. It needs a custom metrics adapter.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, autoscalers.yaml]
patches:
  # Or each apply would undo the autoscaler's count.
  - target: {kind: Deployment, name: kvrelay-(prefill|decode)}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
