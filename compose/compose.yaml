# A mesh on one host. See docs/deploying.md.
#   docker compose up --wait [--scale prefill=2 --scale decode=3]
name: kvrelay

x-member: &member
  env_file: [{path: .env, required: false}] # any KVRELAY_* variable, and HF_TOKEN
  volumes:
    - secret:/run/kvrelay/secret:ro

x-token: &token
  KVRELAY_MESH_TOKEN_FILE: /run/kvrelay/secret/mesh-token

x-after-secret: &after-secret
  secret: {condition: service_completed_successfully}

x-node: &node
  <<: *member
  extends: {file: services.yaml, service: node}
  depends_on: *after-secret
  networks:
    default: {aliases: [nodes]} # by which Prometheus finds the nodes of every model
  environment:
    <<: *token
    KVRELAY_METRICS_PORT: "9100"

services:
  # Builds the image for all, and makes the mesh token unless there is one.
  secret:
    image: kvrelay:${DEVICE:-cpu}
    pull_policy: never
    build:
      context: ..
      dockerfile: compose/Dockerfile
      args: [BASE_IMAGE, DEVICE]
    network_mode: none
    working_dir: /run/kvrelay/secret
    entrypoint: [sh, -ec]
    command: ["umask 077; test -s mesh-token || head -c 32 /dev/urandom | base64 > mesh-token"]
    volumes:
      - secret:/run/kvrelay/secret

  prefill:
    <<: *node
    command: [prefill, --port=7100]

  decode:
    <<: *node
    command: [decode, --port=7200]

  router:
    <<: *member
    extends: {file: services.yaml, service: router}
    # So it stops first, and drains while its nodes are still there.
    depends_on:
      <<: *after-secret
      prefill: {condition: service_started}
      decode: {condition: service_started}
    environment:
      <<: *token
      KVRELAY_PORT: "8000"
      KVRELAY_GRPC_PORT: "8001"
      # Each name resolves to all of its replicas.
      KVRELAY_PREFILL: prefill:7100
      KVRELAY_DECODE: decode:7200
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:${HTTP_PORT:-8000}:8000
      - ${PUBLISH_HOST:-127.0.0.1}:${GRPC_PORT:-8001}:8001

volumes:
  models:
  kv-store:
  secret:
  claims:
    # In memory, since nodes write to it all the time as they lend each other cores.
    driver_opts: {type: tmpfs, device: tmpfs, o: mode=1777}
