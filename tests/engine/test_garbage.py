"""A busy leader spends much of its time on garbage collection, so a run must leave it none."""

import gc
import weakref

from coordinator import Coordinator
from tests.support import wait_for


class Returned:
    pass


def test_a_finished_run_is_freed_without_the_collector(namespace):
    results = []
    co = Coordinator(f"memory://{namespace}")

    @co.election("e").task(every=0.05)
    def task(run):
        results.append(weakref.ref(result := Returned()))
        return result

    gc.disable()
    try:
        with co:
            wait_for(lambda: results and results[0]() is None)
    finally:
        gc.enable()
