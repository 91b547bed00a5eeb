# A Xeon box that prefills and an Arc box that decodes, with the same .env. See docs/deploying.md.
#   On the Xeon box: docker compose --profile prefill-host up --wait
#   On the Arc box:  docker compose -f compose.yaml -f gpu.yaml --profile decode-host up --wait
name: kvrelay-two-hosts

x-member: &member
  network_mode: host # Compose's own networks and names end at the host
  env_file: [.env]

x-token: &token
  KVRELAY_MESH_TOKEN: ${KVRELAY_MESH_TOKEN:?Put a long random KVRELAY_MESH_TOKEN in .env}

services:
  prefill:
    <<: *member
    extends: {file: ../services.yaml, service: node}
    profiles: [prefill-host]
    command: [prefill, --port=7100]
    environment:
      <<: *token
      KVRELAY_METRICS_PORT: "7101"
      # Where the decode node gets the KV, which may be a faster link than the router's.
      KVRELAY_ADVERTISE_ADDRESS: ${PREFILL_KV_HOST:-${PREFILL_HOST:?Put PREFILL_HOST in .env}}

  decode:
    <<: *member
    extends: {file: ../services.yaml, service: node}
    profiles: [decode-host]
    command: [decode, --port=7200]
    environment:
      <<: *token
      KVRELAY_HOST: 127.0.0.1 # only its router calls it
      KVRELAY_METRICS_PORT: "7201"

  router:
    <<: *member
    extends: {file: ../services.yaml, service: router}
    profiles: [decode-host]
    depends_on: [decode]
    environment:
      <<: *token
      KVRELAY_HOST: ${PUBLISH_HOST:-127.0.0.1} # or 0.0.0.0
      KVRELAY_PORT: ${HTTP_PORT:-8000}
      KVRELAY_GRPC_PORT: ${GRPC_PORT:-8001}
      KVRELAY_PREFILL: ${PREFILL_HOST:?Put PREFILL_HOST in .env}:7100
      KVRELAY_DECODE: 127.0.0.1:7200
      KVRELAY_NODE_METRICS: "true"

volumes:
  models:
  kv-store:
  claims:
    driver_opts: {type: tmpfs, device: tmpfs, o: mode=1777}
