# What every pod has, whatever its role.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: every-pod.yaml
    target: {kind: Deployment}
