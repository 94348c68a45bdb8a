"""A user's program, written against the released API, and run unchanged on either release.

Each line of standard input calls a method of `Service`, and each line of output is its result.
"""

import dataclasses
import json
import logging
import sys
import threading
import traceback

import coordinator
import coordinator_backends
from coordinator import Coordinator, fences

RELEASE = sys.argv[1]
FOR_EVER = 600


class Declined(Exception):
    pass


def note(tx, *words):
    """Leave a row that says what was done, and by which release."""
    from sqlalchemy import text

    row = {"note": " ".join(map(str, [*words, RELEASE]))}
    tx.execute(text("INSERT INTO entry (note) VALUES (:note)"), row)


def debit(once, key):
    """A step whose value differs by release, so that a replay shows whose value it was given."""

    def take(tx):
        note(tx, key, "debit")
        return {"taken": [f"{RELEASE}-€", 900]}

    return once("debit", take, undo=lambda tx, value: note(tx, key, "refund", *value["taken"]))


def decline(_):
    raise Declined("no funds")


class Service:
    def __init__(self):
        self.nodes, self.elections, self.terms, self.hung = {}, {}, {}, {}
        self.fence = self.queue = None
        self.hanging = False
        self.slots = []

    def reset(self):
        for node in list(self.nodes):
            self.stop(node)
        for resource in (self.fence, self.queue):
            if hasattr(resource, "close"):
                resource.close()
        self.__init__()

    # Nodes

    def use_fence(self, kind, where):
        self.fence = getattr(fences, kind)(where) if kind else None

    def start(self, node, url, tasks=(), **options):
        # No test waits for the TTL: a node either stops, or crashes with fast_failover.
        co = self.nodes[node] = Coordinator(url, node=node, ttl=30, **options)
        election = co.election("billing", fences=[self.fence] if self.fence else [])
        self.elections[node] = election
        for name in tasks:
            getattr(self, f"define_{name}")(election)
        co.start()

    def lead(self, node):
        term = self.terms[node] = self.elections[node].wait(60)
        return dataclasses.asdict(term.stamp)

    def believers(self):
        return [node for node, election in self.elections.items() if election.is_leader]

    def stop(self, node):
        self.nodes.pop(node).stop()
        del self.elections[node]

    def serve_metrics(self, node):
        from coordinator.metrics import serve

        return serve(self.nodes[node], "127.0.0.1:0").port

    def put(self, node, values):
        for key, value in values.items():
            self.nodes[node].state.put(key, ["shared", value])
            self.terms[node].state.update(key, lambda _, value=value: ["fenced", value])

    def get(self, node, keys):
        states = self.nodes[node].state, self.elections[node].state
        return {key: [state.get(key) for state in states] for key in keys}

    # Tasks

    def define_tick(self, election):
        @election.task(every="50ms")
        def tick(run):
            self.slots.append(run.scheduled_at.timestamp())
            if len(self.slots) % 5 == 0:
                raise Declined("every fifth")

    def slots_run(self):
        return list(self.slots)

    def define_yearly(self, election):
        election.task(cron="0 3 1 1 *", tz="Europe/Rome", name="yearly")(lambda run: None)
        election.task(cron="0 3 1 1 *", name="failing")(decline)

    def define_hanging(self, election):
        @election.task(every="100ms")
        def hanging(run):
            run.sleep(FOR_EVER)

    def define_charge(self, election):
        bank = self.fence

        @election.task(every="200ms", catch_up="all")
        def charge(run):
            # No `once`, which would hide a slot that ran twice. The token keeps each row unique.
            with bank.transaction(run) as tx:
                note(tx, run.scheduled_at.isoformat(), run.token)
            self.slots.append(run.scheduled_at.timestamp())

    def define_payments(self, election):
        """Tasks that commit a step, and then hang if `hang_runs` has been called."""
        bank = self.fence

        def begin(name, run):
            taken = debit(lambda *args, **undo: bank.once(run, *args, **undo), run.key)
            if self.hanging:
                self.hung[name] = run.key
                run.sleep(FOR_EVER)
            return taken["taken"]

        @election.task(every="1s")
        def finished(run):
            taken = begin("finished", run)
            bank.once(run, "credit", lambda tx: note(tx, run.key, "credit", *taken))

        @election.task(every="1s")
        def declined(run):
            begin("declined", run)
            bank.once(run, "credit", decline)

        @election.task(every="1s", attempts=1)
        def spent(run):
            begin("spent", run)

        @election.task(every="1s")
        def fallback(run):
            try:
                bank.once(run, "card", decline)
                way = "card"
            except Declined:
                way = "wallet"
            begin("fallback", run)
            bank.once(run, "receipt", lambda tx: note(tx, run.key, "receipt", way))

    def hang_runs(self):
        self.hanging = True

    def hung_runs(self):
        return dict(self.hung)

    # Fences

    def raise_to(self, stamp):
        return dataclasses.asdict(self.fence.raise_to(fences.Stamp(**stamp), 30))

    def protect(self):
        self.fence.protect("entry")

    def write(self, node, word):
        term = self.terms[node]
        if isinstance(self.fence, fences.FileFence):
            with self.fence.publish(term, word) as path:
                path.write_text(RELEASE)
            return
        with self.fence.transaction(term) as tx:
            if hasattr(tx, "rpush"):
                tx.rpush(term.stamp.namespace, f"{word} {RELEASE}")
            else:
                note(tx, word)

    # The queue

    def open_queue(self, url, name="orders", **options):
        from coordinator.queue import SqlQueue

        self.queue = SqlQueue(url, name, **options)

    def send(self, body, key=None):
        return self.queue.send(body, key=key)

    def receive(self, wait=0):
        message = self.message = self.queue.receive(wait)
        return message and {n: getattr(message, n) for n in ("id", "key", "body", "attempt")}

    def give_back(self):
        self.message.extend(0)

    def finish(self):
        with self.message.transaction() as tx:
            note(tx, self.message.key, "done")

    def handle(self, then):
        """Debit for one message, and `then` ship it, fail, or hang with the message due again."""
        hung = threading.Event()

        def handler(message):
            taken = debit(message.once, message.key)["taken"]
            if then == "hang":
                message.extend(0)
                hung.set()
                threading.Event().wait(FOR_EVER)
            if then == "fail":
                raise Declined("no stock")
            message.once("ship", lambda tx: note(tx, message.key, "ship", *taken))

        if then != "hang":
            return self.queue.handle(handler, wait=30)
        threading.Thread(target=self.queue.handle, args=[handler, 30], daemon=True).start()
        return hung.wait(60)

    def dead_letters(self):
        fields = ("id", "key", "body", "sent_at", "error")
        return [{n: getattr(letter, n) for n in fields} for letter in self.queue.dead_letters()]

    def resend(self, letter):
        return self.queue.resend(letter)

    def discard(self, letter):
        return self.queue.discard(letter)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    service = Service()
    for line in sys.stdin:
        method, args, kwargs = json.loads(line)
        reply = {"packages": [coordinator.__file__, coordinator_backends.__file__]}
        try:
            reply["value"] = getattr(service, method)(*args, **kwargs)
        except Exception as error:
            traceback.print_exc()
            reply["raised"] = f"{type(error).__name__}: {error}"
        print(json.dumps(reply, default=str), flush=True)
