"""A candidate. Every candidate program takes HOSTS NAMESPACE TTL, and speaks the same lines.

It says `lead` on winning, answers `ask` with `yes` or `no`, and on `resign` rejoins at the back.
"""

import os
import sys

from coordinator import Coordinator

hosts, namespace, ttl, scheme, *fast = sys.argv[1:]
with Coordinator(f"{scheme}://{hosts}/{namespace}", ttl=ttl, fast_failover=bool(fast)) as co:
    election = co.election("e")

    @election.on_elected
    def announce(term):
        os.write(1, b"lead\n")

    for line in sys.stdin:
        if line == "resign\n":
            election.resign()
        else:
            os.write(1, b"yes\n" if election.is_leader else b"no\n")
