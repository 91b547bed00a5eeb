apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-prefill
spec:
  replicas: 2
  strategy: # a full cluster has no spare cores for a further pod
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
      annotations: {prometheus.io/port: "9100"}
    spec:
      containers:
        - name: kvrelay
          args: [prefill, --port=7100, --metrics-port=9100]
          ports:
            - {name: grpc, containerPort: 7100}
            - {name: http, containerPort: 9100}
          # Equal, and in whole CPUs: the CPU Manager's static policy then gives it cores of its own.
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {cpu: "8", memory: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-prefill
spec:
  clusterIP: None # so that the name resolves to every pod
  publishNotReadyAddresses: true # routers then watch a pod while it loads, and use it at once
  selector: {app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 7100, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
