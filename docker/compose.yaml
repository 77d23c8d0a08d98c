# Four Postgres machines and two proxies. `docker/cluster` runs this, and keeps its password in docker/.env.

x-machine: &machine
  image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
  # The keepalives end a vanished proxy's transactions, and so free their locks, within about 10 s.
  command: >-
    postgres -c wal_level=logical -c max_connections=300 -c max_prepared_transactions=300
    -c tcp_keepalives_idle=5 -c tcp_keepalives_interval=1 -c tcp_keepalives_count=4 -c tcp_user_timeout=10s
  environment:
    POSTGRES_DB: keyway
    POSTGRES_PASSWORD: ${KEYWAY_PASSWORD:?set KEYWAY_PASSWORD, or use docker/cluster}
    PGDATA: /var/lib/postgresql/data/keyway
  shm_size: 256m
  stop_signal: SIGINT
  healthcheck:
    # Over TCP, since the server that sets up a new volume listens only on its socket.
    test: [CMD, bash, -c, exec 3<>/dev/tcp/127.0.0.1/5432 && pg_isready -q -h 127.0.0.1 -U postgres]
    interval: ${KEYWAY_HEALTH_INTERVAL:-2s}
    timeout: 5s
    retries: 30

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args:
    RUST_IMAGE: ${RUST_IMAGE:-rust:1.95-bookworm}
    RUNTIME_IMAGE: ${RUNTIME_IMAGE:-debian:bookworm-slim}
    POSTGRES_IMAGE: ${POSTGRES_IMAGE:-postgres:17-bookworm}

x-keyway: &keyway
  environment:
    KEYWAY_PASSWORD: ${KEYWAY_PASSWORD}
    PGUSER: postgres
    PGPASSWORD: ${KEYWAY_PASSWORD}
  cap_drop: [ALL]
  read_only: true

x-proxy: &proxy
  <<: *keyway
  image: keyway:local
  build: { <<: *build, target: proxy }
  volumes: ["${KEYWAY_TOML:-./keyway.toml}:/etc/keyway/keyway.toml:ro"]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    m1: { condition: service_healthy }
    m2: { condition: service_healthy }
    m3: { condition: service_healthy }
    m4: { condition: service_healthy }

services:
  m1: { <<: *machine, volumes: ["m1:/var/lib/postgresql/data"] }
  m2: { <<: *machine, volumes: ["m2:/var/lib/postgresql/data"] }
  m3: { <<: *machine, volumes: ["m3:/var/lib/postgresql/data"] }
  m4: { <<: *machine, volumes: ["m4:/var/lib/postgresql/data"] }
  # These start only when they are named, to be added to the cluster.
  m5: { <<: *machine, volumes: ["m5:/var/lib/postgresql/data"], profiles: [spare] }
  m6: { <<: *machine, volumes: ["m6:/var/lib/postgresql/data"], profiles: [spare] }

  proxy1:
    <<: *proxy
    ports: ["127.0.0.1:${KEYWAY_PORT_1-6432}:6432", "127.0.0.1:${KEYWAY_HTTP_PORT_1-9432}:9432"]
  proxy2:
    <<: *proxy
    ports: ["127.0.0.1:${KEYWAY_PORT_2-6433}:6432", "127.0.0.1:${KEYWAY_HTTP_PORT_2-9433}:9432"]

  tools:
    <<: *keyway
    image: keyway-tools:local
    build: { <<: *build, target: tools }
    volumes: ["${KEYWAY_TOML:-./keyway.toml}:/etc/keyway/keyway.toml:ro", "./reports:/reports"]
    working_dir: /reports
    profiles: [tools]

volumes: { m1: {}, m2: {}, m3: {}, m4: {}, m5: {}, m6: {} }
