"""Throwaway servers on loopback, and a network that can be made to fail, for drills and tests."""

from coordinator._servers.etcd import Etcd
from coordinator._servers.mysql import MySql
from coordinator._servers.postgresql import Postgres
from coordinator._servers.redis import Redis
from coordinator._servers.relay import Relay
from coordinator._servers.sandbox import Sandbox
from coordinator._servers.server import Member, Server
from coordinator._servers.zookeeper import ZooKeeper

__all__ = [
    "Etcd",
    "Member",
    "MySql",
    "Postgres",
    "Redis",
    "Relay",
    "Sandbox",
    "Server",
    "ZooKeeper",
]
