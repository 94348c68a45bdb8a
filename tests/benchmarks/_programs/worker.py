"""URL TTL: a service with a task and some state, which resigns when told to."""

import os
import sys
from contextlib import suppress

from coordinator import Coordinator, CoordinatorError

with Coordinator(sys.argv[1], ttl=sys.argv[2]) as co:
    election = co.election("e")

    @election.task(every="250ms")
    def tick(run):
        run.term.state.put("last", run.key)

    @election.on_elected
    def announce(term):
        os.write(1, b"lead\n")

    for _ in sys.stdin:
        with suppress(CoordinatorError):
            election.resign()
