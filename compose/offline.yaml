# For a host with no way out: the model comes from read-only folders.
x-offline: &offline
  environment:
    HF_HUB_OFFLINE: "1"
    KVRELAY_MODEL: /model
    KVRELAY_SERVED_MODEL_NAME: ${KVRELAY_SERVED_MODEL_NAME:?Set the model's name in the API}

x-node: &node
  <<: *offline
  volumes:
    - type: bind
      source: ${MODEL_DIR:?Set MODEL_DIR to the model's folder}
      target: /model
      read_only: true

services:
  prefill: *node
  decode: *node
  router:
    <<: *offline
    volumes: !override # no model volume, which has the packed weights
      - secret:/run/kvrelay/secret:ro
      - type: bind
        source: ${ROUTER_MODEL_DIR:?Set ROUTER_MODEL_DIR to a copy of it without the weights}
        target: /model
        read_only: true
