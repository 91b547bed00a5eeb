# Puts nginx on the router's ports, so that routers can be scaled and replaced under load.
# See docs/upgrading.md.
services:
  router:
    ports: !reset []

  balancer:
    image: ${NGINX_IMAGE:-docker.io/library/nginx:1.28-alpine}
    restart: unless-stopped
    depends_on: [router] # so it stops first, and its streams finish
    stop_signal: SIGQUIT
    stop_grace_period: ${GRACE_PERIOD:-45s}
    user: "10001:10001"
    read_only: true
    tmpfs: ["/tmp:size=2g,mode=1777"] # for requests' bodies
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    entrypoint: [sh, -ec]
    command:
      - |
        # nginx does not read resolv.conf, and each engine has its DNS at another address.
        dns=$$(awk '/^nameserver/ {print $$2; exit}' /etc/resolv.conf)
        echo "resolver $$dns valid=1s ipv6=off;" > /tmp/resolver.conf
        exec nginx -e stderr -c /etc/nginx/kvrelay.conf
    volumes:
      - ./nginx.conf:/etc/nginx/kvrelay.conf:ro
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:${HTTP_PORT:-8000}:8000
      - ${PUBLISH_HOST:-127.0.0.1}:${GRPC_PORT:-8001}:8001
