apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kvrelay-prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kvrelay-prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # About what a new prompt would wait. Keep it above the time of your usual prompt.
    - type: Pods
      pods:
        metric: {name: kvrelay_backlog_seconds}
        target: {type: AverageValue, averageValue: "10"}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60} # one long prompt is no trend
    scaleDown: {stabilizationWindowSeconds: 900} # a pod takes its prefix cache with it
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kvrelay-decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kvrelay-decode}
  minReplicas: 2 # so that a stream has somewhere to resume
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: kvrelay_requests_waiting}
        target: {type: AverageValue, averageValue: "1"}
    # Streams slow each other down long before any has to wait.
    - type: Pods
      pods:
        metric: {name: kvrelay_requests_running}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}
    scaleDown: {stabilizationWindowSeconds: 900}
