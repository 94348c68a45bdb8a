# Three members of ZooKeeper, PostgreSQL, and three nodes of examples/billing.
#   docker compose -f compose/zookeeper.yaml up

x-member: &member
  extends: {file: common.yaml, service: server}
  healthcheck:
    test: [CMD, serve, healthy, zookeeper]

x-billing: &billing
  extends: {file: common.yaml, service: billing}
  environment:
    COORDINATOR_URL: zk://zookeeper1:2181,zookeeper2:2181,zookeeper3:2181/example
  depends_on:
    postgresql: {condition: service_healthy}

services:
  zookeeper1:
    <<: *member
    command: serve zookeeper 1 zookeeper1 zookeeper2 zookeeper3
    ports: ["127.0.0.1:12181:2181"]
  zookeeper2:
    <<: *member
    command: serve zookeeper 2 zookeeper1 zookeeper2 zookeeper3
    ports: ["127.0.0.1:22181:2181"]
  zookeeper3:
    <<: *member
    command: serve zookeeper 3 zookeeper1 zookeeper2 zookeeper3
    ports: ["127.0.0.1:32181:2181"]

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
