"""etcd 3.4 and later: a lease is a lease, and a ticket's token is its `create_revision`."""

from coordinator_backends.etcd._backend import EtcdBackend
from coordinator_backends.etcd._etcd3 import Etcd3Backend

__all__ = ["Etcd3Backend", "EtcdBackend"]
