# A resource manager, and three node managers on two racks. See docs/install.md.
# `--env-file docker/ha.env` adds PostgreSQL and a standby.

x-creel: &creel
  build:
    context: .
    # With no value, each comes from the environment, or else from the Dockerfile.
    args: [BUILDER_IMAGE, RUNTIME_IMAGE]
  init: true

# The checks send no token, so they need not know the authority.
x-health: &health
  interval: 2s
  timeout: 2s
  retries: 5
  start_period: 30s

x-rm: &rm
  <<: *creel
  restart: unless-stopped
  # A new cluster has TLS anyway. This answers for volumes that were made without it.
  command: [creel, rm, --data-dir=/var/lib/creel, --listen=0.0.0.0:8088, --tls=required]
  environment:
    CREEL_DATABASE_URL: ${CREEL_RM_DATABASE:-}
    CREEL_URL: ${CREEL_RM_URLS:-https://127.0.0.1:8088}
  networks: [default, database]
  healthcheck:
    <<: *health
    # A standby is healthy, though never ready.
    test: [CMD, curl, -fsSk, --noproxy, "*", "https://127.0.0.1:8088/healthz"]

x-node: &node
  <<: *creel
  # As root it can run each user's tasks under a UID that cannot read the node's credentials.
  user: root
  restart: unless-stopped
  depends_on:
    join-token:
      condition: service_completed_successfully
  entrypoint:
    - creel
    - node
    - --rm=${CREEL_RM_URLS:-https://rm:8088}
    - --token-file=/var/lib/creel-join/node.token
    - --data-dir=/var/lib/creel
    - --listen=0.0.0.0:8042
    # Docker allows no sandbox here, so those who share a node see each other's processes and /tmp.
    - --allow-users=${CREEL_ALLOW_USERS:-admin}
    # The nodes share one machine, and each would otherwise offer all of it.
    - --resources=${CREEL_NODE_RESOURCES:-cpu:2;memory:2GiB}
    # Tasks cannot outlive the Docker container, so they get their grace period first.
    - --stop-containers-on-exit
  stop_grace_period: 20s
  healthcheck:
    <<: *health
    test: [CMD, curl, -fsSk, --noproxy, "*", "https://127.0.0.1:8042/readyz"]

services:
  rm:
    <<: *rm
    # A standby redirects to the leader's host name.
    hostname: rm
    ports:
      - "127.0.0.1:${CREEL_PORT:-8088}:8088"
    volumes:
      - rm:/var/lib/creel

  standby:
    <<: *rm
    profiles: [ha]
    hostname: standby
    # Users' files and secrets follow a failover only if both have one store and one key.
    command:
      - creel
      - rm
      - --data-dir=/var/lib/creel
      - --listen=0.0.0.0:8088
      - --tls=required
      - --store=/var/lib/creel-rm/store
      - --secrets-key=/var/lib/creel-rm/secrets.key
    # The first to lead writes the tokens, and join-token looks for them in rm's volume.
    depends_on:
      rm:
        condition: service_healthy
    ports:
      - "127.0.0.1:${CREEL_STANDBY_PORT:-8089}:8088"
    volumes:
      - standby:/var/lib/creel
      - rm:/var/lib/creel-rm

  # rm cannot depend on a service of a profile, so it waits for the database by itself.
  postgres:
    profiles: [ha]
    build:
      context: docker
      dockerfile: postgres.Dockerfile
      args: [RUNTIME_IMAGE]
    restart: unless-stopped
    networks: [database]
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      test: [CMD, pg_isready]

  # Copies node.token to a volume of its own, so that no node sees admin.token or the database.
  join-token:
    <<: *creel
    command: [install, --mode=600, /var/lib/creel/node.token, /var/lib/creel-join/]
    network_mode: none
    depends_on:
      rm:
        condition: service_healthy
    volumes:
      - rm:/var/lib/creel:ro
      - join:/var/lib/creel-join

  node1:
    <<: *node
    hostname: node1
    command: [--advertise=node1, --rack=/rack1, --label=rack_id=R1N1]
    volumes:
      - node1:/var/lib/creel
      - join:/var/lib/creel-join:ro

  node2:
    <<: *node
    hostname: node2
    command: [--advertise=node2, --rack=/rack1, --label=rack_id=R1N2]
    volumes:
      - node2:/var/lib/creel
      - join:/var/lib/creel-join:ro

  node3:
    <<: *node
    hostname: node3
    command: [--advertise=node3, --rack=/rack2, --label=rack_id=R2N3]
    volumes:
      - node3:/var/lib/creel
      - join:/var/lib/creel-join:ro

networks:
  # The database asks for no password, so the nodes and their tasks are kept off this network.
  database:
    internal: true
    driver_opts:
      # So are the host's users: this leaves the host with no address on it.
      com.docker.network.bridge.inhibit_ipv4: "true"

volumes:
  rm:
  standby:
  postgres:
  join:
  node1:
  node2:
  node3:
