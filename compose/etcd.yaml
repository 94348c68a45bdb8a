# Three members of etcd, PostgreSQL, and three nodes of examples/billing.
#   docker compose -f compose/etcd.yaml up

x-member: &member
  extends: {file: common.yaml, service: server}
  healthcheck:
    test: [CMD, serve, healthy, etcd]

x-billing: &billing
  extends: {file: common.yaml, service: billing}
  environment:
    COORDINATOR_URL: etcd://etcd1:2379,etcd2:2379,etcd3:2379/example
  depends_on:
    postgresql: {condition: service_healthy}

services:
  etcd1:
    <<: *member
    command: serve etcd 1 etcd1 etcd2 etcd3
    ports: ["127.0.0.1:12379:2379"]
  etcd2:
    <<: *member
    command: serve etcd 2 etcd1 etcd2 etcd3
    ports: ["127.0.0.1:22379:2379"]
  etcd3:
    <<: *member
    command: serve etcd 3 etcd1 etcd2 etcd3
    ports: ["127.0.0.1:32379:2379"]

  postgresql:
    extends: {file: common.yaml, service: postgresql}

  billing1:
    <<: *billing
    hostname: billing1
    ports: ["127.0.0.1:8001:8000"]
  billing2:
    <<: *billing
    hostname: billing2
    ports: ["127.0.0.1:8002:8000"]
  billing3:
    <<: *billing
    hostname: billing3
    ports: ["127.0.0.1:8003:8000"]
