apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-router
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/component: router}
      annotations: {prometheus.io/port: "8000"}
    spec:
      containers:
        - name: kvrelay
          args: [router, --prefill=kvrelay-prefill:7100, --decode=kvrelay-decode:7200]
          env:
            # A node hands its streams over, but a router's must finish, and on CPUs take minutes.
            - {name: KVRELAY_DRAIN_TIMEOUT, value: "600"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay
spec:
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: router}
