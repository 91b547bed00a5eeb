# Gives every role the config file kvrelay.yaml in CONFIG_DIR, which must name the model.
x-configured: &configured
  environment:
    KVRELAY_CONFIG: /etc/kvrelay/kvrelay.yaml
    KVRELAY_MODEL: "" # or the default would win over the file
  volumes:
    # The folder, since a mount of the file would not follow an editor that replaces it.
    - type: bind
      source: ${CONFIG_DIR:?Set CONFIG_DIR to the folder that has kvrelay.yaml}
      target: /etc/kvrelay
      read_only: true

services:
  prefill: *configured
  decode: *configured
  router: *configured
