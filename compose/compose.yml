# Three hospitals on one machine, each with its own node, Mosquitto and volume. From this folder:
#
#     docker compose run --build --rm --volume "$PWD/schema.toml:/schema.toml:ro" setup /schema.toml
#     docker compose up --wait

x-confined: &confined
  image: wardmesh:local
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: local }

x-node: &node
  <<: *confined
  command: [run, /node]
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python, /opt/wardmesh/healthcheck.py, /node]
    interval: 30s
    timeout: 15s
    start_period: 60s

x-broker: &broker
  <<: *confined
  command: [broker, /node]
  restart: unless-stopped
  healthcheck:
    # Is port 8883 (22B3) listening (0A)? A connection would leave a failed handshake in the log each time.
    test: [CMD, grep, -q, ":22B3 00000000:0000 0A", /proc/net/tcp]
    interval: 10s
    start_period: 60s

services:
  setup:
    <<: *confined
    build: { context: .., dockerfile: compose/Dockerfile }
    profiles: [setup]
    entrypoint: [sh, /opt/wardmesh/setup.sh, /hospitals]
    network_mode: none
    healthcheck: { disable: true }
    volumes: ["north:/hospitals/north", "south:/hospitals/south", "east:/hospitals/east"]

  north:
    <<: *node
    volumes: ["north:/node"]
    ports: ["127.0.0.1:8441:8443"]
  north-broker:
    <<: *broker
    volumes: ["north:/node"]

  south:
    <<: *node
    volumes: ["south:/node"]
    ports: ["127.0.0.1:8442:8443"]
  south-broker:
    <<: *broker
    volumes: ["south:/node"]

  east:
    <<: *node
    volumes: ["east:/node"]
    ports: ["127.0.0.1:8443:8443"]
  east-broker:
    <<: *broker
    volumes: ["east:/node"]

volumes:
  north:
  south:
  east:
