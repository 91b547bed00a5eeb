global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# Each name resolves to all of its replicas.
scrape_configs:
  - job_name: kvrelay-router
    dns_sd_configs:
      - {names: [router], type: A, port: 8000, refresh_interval: 5s}
  - job_name: kvrelay-nodes
    dns_sd_configs:
      - {names: [nodes], type: A, port: 9100, refresh_interval: 5s}
