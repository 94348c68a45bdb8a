"""URL TTL COUNT: a node in many elections. It says when it has `joined` and `lead`s them all."""

import os
import sys
from collections import Counter

from coordinator import Coordinator

url, ttl, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
co = Coordinator(url, ttl=ttl)
seen = Counter()


def listen(event, fields):
    seen[event] += 1
    if event in ("joined", "term began") and seen[event] == count:
        os.write(1, b"joined\n" if event == "joined" else b"lead\n")
    elif event == "lease renewed":
        os.write(1, b"renewed\n")


co._client.events.listeners.append(listen)
os.write(1, b"ready\n")
input()
with co:
    for index in range(count):
        co.election(f"e{index}")
    input()
    os.write(1, b"lapses %d\n" % seen["lease lapsed"])
    input()
