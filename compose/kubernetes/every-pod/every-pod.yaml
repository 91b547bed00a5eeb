apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  # Cluster DNS may hide a new pod from the routers for 30 s. Until then, an update stops no other.
  minReadySeconds: 30
  progressDeadlineSeconds: 3700 # or `rollout status` gives up on a download after 10 minutes
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true"}
    spec:
      # Or the Service named kvrelay would set KVRELAY_PORT, which is a flag.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the pause below and a router's --drain-timeout. A pod ends once it is idle.
      terminationGracePeriodSeconds: 620
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvrelay
          image: kvrelay:cpu
          envFrom:
            - configMapRef: {name: kvrelay}
          env:
            - name: KVRELAY_MESH_TOKEN
              valueFrom:
                secretKeyRef: {name: kvrelay, key: mesh-token}
            - name: KVRELAY_API_KEY
              valueFrom:
                secretKeyRef: {name: kvrelay, key: api-key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: kvrelay, key: hf-token, optional: true}
          # An hour for a download and a load.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # for its address to leave the Service, before it turns requests away
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
