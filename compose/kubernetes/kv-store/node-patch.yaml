apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: kvrelay
          env:
            - {name: KVRELAY_KV_STORE_DIR, value: /kv-store}
          volumeMounts:
            - {name: kv-store, mountPath: /kv-store}
      volumes:
        - name: kv-store
          persistentVolumeClaim: {claimName: kvrelay-kv-store}
