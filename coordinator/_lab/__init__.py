"""Throwaway servers on loopback, and a network that can be made to fail, for drills and tests."""

from coordinator._lab.etcd import Etcd
from coordinator._lab.postgresql import Postgres
from coordinator._lab.redis import Redis
from coordinator._lab.relay import Relay
from coordinator._lab.sandbox import Sandbox
from coordinator._lab.server import Member, Server
from coordinator._lab.zookeeper import ZooKeeper

__all__ = ["Etcd", "Member", "Postgres", "Redis", "Relay", "Sandbox", "Server", "ZooKeeper"]
