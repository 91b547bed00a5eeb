# One name for the pods of both models. A router sorts them by the model that each one shows.
apiVersion: v1
kind: Service
metadata:
  name: kvrelay-encoder
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: encoder}
  ports:
    - {name: grpc, port: 7100, targetPort: grpc}
