apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-decode
spec:
  replicas: 2
  strategy: # a full cluster has no spare cores for a further pod
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
      annotations: {prometheus.io/port: "9100"}
    spec:
      containers:
        - name: kvrelay
          args: [decode, --port=7200, --metrics-port=9100]
          ports:
            - {name: grpc, containerPort: 7200}
            - {name: http, containerPort: 9100}
          # Equal, and in whole CPUs: the CPU Manager's static policy then gives it cores of its own.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-decode
spec:
  clusterIP: None # so that the name resolves to every pod
  publishNotReadyAddresses: true # routers then watch a pod while it loads, and use it at once
  selector: {app.kubernetes.io/component: decode}
  ports:
    - {name: grpc, port: 7200, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvrelay-decode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
