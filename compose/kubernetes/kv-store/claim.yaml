apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvrelay-kv-store
spec:
  accessModes: [ReadWriteMany] # ReadWriteOnce will do if all the pods are on one host
  resources:
    requests: {storage: 70Gi} # a little more than --kv-store-bytes
