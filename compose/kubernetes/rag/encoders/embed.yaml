apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvrelay-embed
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: embed}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: embed}
      annotations: {prometheus.io/port: "9100"}
    spec:
      containers:
        - name: kvrelay
          args: [prefill, --port=7100, --metrics-port=9100, --max-model-len=auto, $(EMBED_MODEL)]
          ports:
            - {name: grpc, containerPort: 7100}
            - {name: http, containerPort: 9100}
          resources:
            requests: {cpu: "4", memory: 2Gi}
            limits: {cpu: "4", memory: 2Gi}
