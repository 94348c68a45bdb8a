"""What a store says of its own load and size."""

import http.client
from contextlib import closing

_ETCD = {
    "requests": "grpc_server_msg_received_total",
    "watches": "etcd_debugging_mvcc_watcher_total",
    "keys": "etcd_debugging_mvcc_keys_total",
    "revision": "etcd_debugging_mvcc_current_revision",
    "bytes": "etcd_mvcc_db_total_size_in_use_in_bytes",
}
_ZOOKEEPER = {
    "requests": "zk_packets_received",
    "watches": "zk_watch_count",
    "keys": "zk_znode_count",
}


def gauges(server):
    (member,) = server.members
    if server.kind == "etcd":
        with closing(http.client.HTTPConnection("127.0.0.1", member.port_for("metrics"))) as web:
            web.request("GET", "/metrics")
            names, text = _ETCD, web.getresponse().read().decode()
    else:
        names, text = _ZOOKEEPER, server.ask(member, "mntr")
    lines = text.splitlines()
    return {
        gauge: sum(float(line.split()[-1]) for line in lines if line.startswith(name))
        for gauge, name in names.items()
    }
