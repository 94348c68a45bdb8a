"""kazoo's Lock, as in ours.py. It stops believing as soon as kazoo admits to any trouble."""

import os
import sys
import threading

from kazoo.client import KazooClient

hosts, namespace, ttl = sys.argv[1:]
client = KazooClient(hosts, timeout=float(ttl))
client.start(60)
lock = client.Lock(f"/{namespace}/elections/e")
resign, troubled = threading.Event(), threading.Event()
client.add_listener(lambda state: troubled.set())


def stand():
    while True:
        with lock:
            os.write(1, b"lead\n")
            resign.wait()
            resign.clear()


threading.Thread(target=stand, daemon=True).start()
for line in sys.stdin:
    if line == "resign\n":
        resign.set()
    else:
        os.write(1, b"yes\n" if lock.is_acquired and not troubled.is_set() else b"no\n")
