apiVersion: 1
providers:
  - name: kvrelay
    type: file
    options: {path: /etc/grafana/dashboards}
