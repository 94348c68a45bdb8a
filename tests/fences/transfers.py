"""The example's transfer, with a fault at a chosen point. Run, it is the leaders that suffer."""

import json
import os
import queue
import signal
import sys
import threading
from pathlib import Path

from sqlalchemy import create_engine

from coordinator import Coordinator
from coordinator.fences import SqlFence
from examples.bank_transfer import transfer


class Unguarded:
    """What `once` replaces: a plain transaction."""

    def __init__(self, url):
        self._engine = create_engine(url)

    def once(self, run, step, fn, *, undo):
        with self._engine.begin() as tx:
            return fn(tx)

    def close(self):
        self._engine.dispose()


class Watched:
    """Tells `reach` of each point that a transfer passes."""

    def __init__(self, bank, reach):
        self._bank, self._reach = bank, reach

    def once(self, run, step, fn, *, undo):
        def inside(function, point):
            return lambda *args: (function(*args), self._reach(run, point))[0]

        run.check()
        self._reach(run, f"before {step}")
        undo = inside(undo, f"undoing {step}")
        value = self._bank.once(run, step, inside(fn, f"inside {step}"), undo=undo)
        self._reach(run, f"after {step}")
        return value


def stand(co, name, url, guarded, reach):
    bank = SqlFence(url) if guarded else Unguarded(url)
    election = co.election(name, fences=[bank] if guarded else [])

    @election.task(every="1s")
    def standing_order(run):
        try:
            transfer(Watched(bank, reach), run)
        finally:
            reach(run, "returned")

    return bank, election


def suffer(store, guarded, name, url, fault, point):
    struck = queue.SimpleQueue()

    def reach(run, here):
        if here == point and not Path(f"{name}.struck").exists():
            Path(f"{name}.tmp").write_text(json.dumps([os.getpid(), run.key, run.token]))
            os.rename(f"{name}.tmp", f"{name}.struck")
            signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            struck.put(threading.current_thread())

    with Coordinator(store, ttl=4) as co:
        stand(co, name, url, guarded, reach)
        struck.get().join()  # Once woken, it does whatever it was about to.
    Path(f"{name}.ended").touch()


if __name__ == "__main__":
    # One import serves them all.
    plan = json.loads(os.environ["PLAN"])
    for victim in plan["victims"]:
        if not os.fork():
            suffer(plan["store"], plan["guarded"], *victim)
            sys.exit()
    for _ in plan["victims"]:
        os.wait()
