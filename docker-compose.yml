# A resource manager, and three node managers on two racks. See docs/docker.md.

x-creel: &creel
  build:
    context: .
    # With no value, each comes from the environment, or else from the Dockerfile.
    args: [BUILDER_IMAGE, RUNTIME_IMAGE]
  init: true

x-health: &health
  interval: 2s
  timeout: 2s
  retries: 5
  start_period: 30s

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
    - --rm=http://rm:8088
    - --token-file=/var/lib/creel-join/node.token
    - --data-dir=/var/lib/creel
    - --listen=0.0.0.0:8042
    # The nodes share one machine, and each would otherwise offer all of it.
    - --resources=${CREEL_NODE_RESOURCES:-cpu:2;memory:2GiB}
    # Tasks cannot outlive the Docker container, so they get their grace period first.
    - --stop-containers-on-exit
  stop_grace_period: 20s
  healthcheck:
    <<: *health
    test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8042/readyz"]

services:
  rm:
    <<: *creel
    restart: unless-stopped
    ports:
      - "127.0.0.1:${CREEL_PORT:-8088}:8088"
    volumes:
      - rm:/var/lib/creel
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8088/readyz"]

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

volumes:
  rm:
  join:
  node1:
  node2:
  node3:
