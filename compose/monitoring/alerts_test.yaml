# Each alert fires for its fault, and for no look-alike.
#   promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]

tests:
  - name: The only router goes away, and a node is still scraped
    interval: 1m
    input_series:
      - {series: 'kvrelay_nodes{role="decode", state="ready"}', values: 1x5 stale}
      - {series: 'kvrelay_requests_running{role="decode"}', values: 0x10}
    alert_rule_test:
      - {alertname: KvrelayNoRouter, eval_time: 5m}
      - alertname: KvrelayNoRouter
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No router answers Prometheus.}

  - name: One model loses its decode node for good, one for a moment, and one is unloaded
    interval: 1m
    input_series:
      - {series: 'kvrelay_model_state{model_name="lost", state="down", instance="a"}', values: 0 0 1x5}
      - {series: 'kvrelay_model_state{model_name="lost", state="down", instance="b"}', values: 0 0 1x5}
      - {series: 'kvrelay_model_state{model_name="back", state="down"}', values: 0 0 0 0 1 0}
      - {series: 'kvrelay_model_state{model_name="idle", state="down"}', values: 0x7}
      - {series: 'kvrelay_model_state{model_name="idle", state="unloaded"}', values: 1x7}
    alert_rule_test:
      - {alertname: KvrelayNoDecodeNode, eval_time: 1m}
      - alertname: KvrelayNoDecodeNode
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: lost}
            exp_annotations: {summary: "lost has no node to serve it. `kvrelay status` says why."}

  - name: Clients' own errors go on throughout, and server errors begin after 15 minutes
    interval: 1m
    input_series:
      - {series: 'kvrelay_requests_total{status="200"}', values: 0+60x30}
      - {series: 'kvrelay_requests_total{status="400"}', values: 0+30x30}
      - {series: 'kvrelay_requests_total{status="503"}', values: 0x15 10+10x14}
    alert_rule_test:
      - {alertname: KvrelayRequestsFailing, eval_time: 15m}
      - alertname: KvrelayRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 10% of requests end in a server error.}

  - name: A model is held to its own target, and without one to the default
    interval: 1m
    input_series:
      # These two take 1 to 3 s.
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="strict", le="1.0"}', values: 0x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="strict", le="3.0"}', values: 0+60x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="strict", le="+Inf"}', values: 0+60x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="quick", le="1.0"}', values: 0x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="quick", le="3.0"}', values: 0+60x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="quick", le="+Inf"}', values: 0+60x20}
      # These two take 5 to 10 s.
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="patient", le="5.0"}', values: 0x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="patient", le="10.0"}', values: 0+60x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="patient", le="+Inf"}', values: 0+60x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="slow", le="5.0"}', values: 0x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="slow", le="10.0"}', values: 0+60x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="slow", le="+Inf"}', values: 0+60x20}
      - {series: 'kvrelay_ttft_slo_seconds{model_name="strict"}', values: 2x20}
      - {series: 'kvrelay_ttft_slo_seconds{model_name="patient"}', values: 30x20}
      - {series: 'kvrelay_model_state{model_name="strict", state="ready"}', values: 1x20}
      - {series: 'kvrelay_model_state{model_name="quick", state="ready"}', values: 1x20}
      - {series: 'kvrelay_model_state{model_name="patient", state="ready"}', values: 1x20}
      - {series: 'kvrelay_model_state{model_name="slow", state="ready"}', values: 1x20}
    alert_rule_test:
      - {alertname: KvrelayTtftOverTarget, eval_time: 5m}
      - alertname: KvrelayTtftOverTarget
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: strict}
            exp_annotations: {summary: The p90 of strict's time to first token is 2.8s.}
          - exp_labels: {severity: warning, model_name: slow}
            exp_annotations: {summary: The p90 of slow's time to first token is 9.5s.}

  - name: One link stays cut, and another comes back
    interval: 1m
    input_series:
      - {series: 'kvrelay_failed_links{role="decode", address="cut:7200"}', values: 0 1x5}
      - {series: 'kvrelay_failed_links{role="prefill", address="back:7100"}', values: 0 0 0 1 1 0}
    alert_rule_test:
      - alertname: KvrelayLinkFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, role: decode, address: "cut:7200"}
            exp_annotations:
              summary: The decode node cut:7200 cannot get KV from a prefill node that is ready.

  - name: One store fills up, one has room, and one node has none
    interval: 1m
    input_series:
      - {series: 'kvrelay_store_bytes{role="prefill", address="full:7100"}', values: 0+10x9 99x20}
      - {series: 'kvrelay_store_limit_bytes{role="prefill", address="full:7100"}', values: 100x30}
      - {series: 'kvrelay_store_bytes{role="prefill", address="half:7100"}', values: 50x30}
      - {series: 'kvrelay_store_limit_bytes{role="prefill", address="half:7100"}', values: 100x30}
      - {series: 'kvrelay_store_bytes{role="decode", address="none:7200"}', values: 0x30}
      - {series: 'kvrelay_store_limit_bytes{role="decode", address="none:7200"}', values: 0x30}
    alert_rule_test:
      - {alertname: KvrelayStoreFull, eval_time: 20m}
      - alertname: KvrelayStoreFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, role: prefill, address: "full:7100"}
            exp_annotations:
              summary: The KV store of full:7100 is full, so new documents evict old ones.

  - name: One store cannot be written any more, and another fails once
    interval: 1m
    input_series:
      - {series: 'kvrelay_store_failing{role="prefill", address="broken:7100"}', values: 0 1x10}
      - {series: 'kvrelay_store_failing{role="decode", address="once:7200"}', values: 0x7 1 0}
    alert_rule_test:
      - alertname: KvrelayStoreFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, role: prefill, address: "broken:7100"}
            exp_annotations:
              summary: "broken:7100 cannot write to its KV store. `kvrelay status` says why."
