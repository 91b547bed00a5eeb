# Rules for any Prometheus that scrapes a mesh. See docs/monitoring.md.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayNoRouter
        expr: absent(kvrelay_nodes)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router answers Prometheus.

      # A model that embeds or scores has no decode node, and is down without a prefill node.
      - alert: KvrelayNoDecodeNode
        expr: max by (model_name) (kvrelay_model_state{state="down"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no node to serve it. `kvrelay status` says why."

      - alert: KvrelayRequestsFailing
        expr: |
          sum(rate(kvrelay_requests_total{status=~"5.."}[5m]))
            / sum(rate(kvrelay_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in a server error."

      # A model's target is its --ttft-slo. Without one it is the 5 s here, which you should set.
      - alert: KvrelayTtftOverTarget
        expr: |
          histogram_quantile(0.9, sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m])))
            > (max by (model_name) (kvrelay_ttft_slo_seconds) or 5 * group by (model_name) (kvrelay_model_state))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p90 of {{ $labels.model_name }}'s time to first token is {{ $value | humanizeDuration }}."

      - alert: KvrelayLinkFailing
        expr: max by (role, address) (kvrelay_failed_links) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} node {{ $labels.address }} cannot get KV from a prefill node that is ready."

      # The limit is the cap, or less if the disk is short. It is 0 on a node without a store.
      - alert: KvrelayStoreFull
        expr: max by (role, address) (kvrelay_store_bytes / (kvrelay_store_limit_bytes > 0)) > 0.95
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The KV store of {{ $labels.address }} is full, so new documents evict old ones."

      - alert: KvrelayStoreFailing
        expr: max by (role, address) (kvrelay_store_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} cannot write to its KV store. `kvrelay status` says why."
