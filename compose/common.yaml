# The parts that etcd.yaml and zookeeper.yaml extend. It is not meant to be started itself.
services:
  server:
    image: ${COORDINATOR_SERVERS_IMAGE:-coordinator-servers}
    build:
      context: ..
      dockerfile: compose/Dockerfile
      target: servers
    restart: unless-stopped
    healthcheck:
      interval: 2s
      timeout: 10s
      retries: 5
      start_period: 2m

  postgresql:
    extends: server
    command: serve postgresql
    stop_signal: SIGINT
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-example}
    ports: ["127.0.0.1:15432:5432"]
    healthcheck:
      test: [CMD, serve, healthy, postgresql]

  billing:
    image: ${COORDINATOR_SERVICE_IMAGE:-coordinator-service}
    build:
      context: ..
      dockerfile: compose/Dockerfile
      target: service
    restart: unless-stopped
    # Longer than the drain, so that a stopping leader finishes its run and resigns.
    stop_grace_period: 40s
    environment:
      BILLING_DATABASE: postgresql://postgres@postgresql/postgres
      PGPASSWORD: ${POSTGRES_PASSWORD:-example}
      BILLING_LISTEN: 0.0.0.0:8000
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/healthz")
      interval: 5s
      timeout: 10s
      retries: 3
      start_period: 2m
