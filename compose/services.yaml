# What the roles are in every deployment. The other files here extend these.
services:
  common:
    image: kvrelay:${DEVICE:-cpu}
    pull_policy: never # it is built here, or loaded from a file
    restart: unless-stopped
    # Longer than --drain-timeout. Compose's own 10 s would cut streams off.
    stop_grace_period: ${GRACE_PERIOD:-45s}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    logging:
      driver: json-file
      options: {max-size: 50m, max-file: "3"}
    environment:
      KVRELAY_MODEL: ${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # Secrets may come from the shell too. Or an exported key would leave the router open.
      KVRELAY_API_KEY: ${KVRELAY_API_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - models:/models
    healthcheck:
      interval: 10s
      timeout: 5s
      start_period: 1h # for a download. It ends at the first success.

  router:
    extends: common
    command: [router]
    healthcheck:
      test: [CMD, python, -IS, /opt/kvrelay/health.py, router]

  node:
    extends: common
    environment:
      KVRELAY_CLAIMS_DIR: /run/kvrelay/claims
      KVRELAY_KV_STORE_DIR: ${KVRELAY_KV_STORE_DIR:-}
    volumes:
      - claims:/run/kvrelay/claims
      - kv-store:/kv-store # used with KVRELAY_KV_STORE_DIR=/kv-store
    healthcheck:
      test: [CMD, python, -IS, /opt/kvrelay/health.py, node]
