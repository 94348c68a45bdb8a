"""ZooKeeper: a lease is a session, a ticket an ephemeral sequential znode, a token its czxid."""

from coordinator_backends.zookeeper._backend import ZooKeeperBackend

__all__ = ["ZooKeeperBackend"]
