# Keeps KV on a volume that all nodes share. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - path: node-patch.yaml
    target: {kind: Deployment, name: "kvrelay-(prefill|decode)"}
