# Adds Prometheus with the alert rules, and Grafana with the dashboard at http://localhost:3000.
services:
  prometheus:
    image: ${PROMETHEUS_IMAGE:-docker.io/prom/prometheus:v3.5.0}
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/kvrelay/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./monitoring:/etc/prometheus/kvrelay:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090

  grafana:
    image: ${GRAFANA_IMAGE:-docker.io/grafana/grafana:12.1.0}
    restart: unless-stopped
    environment:
      # Anyone on this host may look, and there is no account with a known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvrelay.json
      # It calls nobody but Prometheus.
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/kvrelay.yaml:ro
      - ./monitoring/provider.yaml:/etc/grafana/provisioning/dashboards/kvrelay.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/kvrelay.json:ro
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000

volumes:
  prometheus:
