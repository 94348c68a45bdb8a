"""Workers that are killed and frozen at random, while the messages and slots keep coming."""

import os
import random
import signal
import time
from contextlib import closing
from itertools import count

import pytest

from coordinator._servers import Postgres
from coordinator.queue import SqlQueue
from tests.support import wait_for
from tests.support.databases import Db
from tests.support.queue_workers import VISIBILITY, Workers


@pytest.fixture
def workers(tmp_path):
    with closing(Workers(tmp_path)) as workers:
        yield workers


def committed(db):
    """For each group or schedule, its numbers in the order of their commits."""
    found = {}
    for name, number, _ in map(str.split, db.notes()):
        found.setdefault(name, []).append(int(number))
    return found


def drain(queue):
    wait_for(lambda: not (s := queue.stats()).depth + s.running + s.delayed, 120)


def test_each_message_and_slot_commits_once_and_each_group_in_order(db, queue, workers):
    print("seed", seed := random.randrange(2**32))
    chance = random.Random(seed)
    alive = [workers.start(db.url, aio=number == 1) for number in range(3)]
    queue.schedule("free", 0, every="200ms", catch_up="all")
    queue.schedule("ordered", 0, every="500ms", catch_up="all", group="ordered")
    began = time.time() * 10
    sent = {group: [] for group in ("a", "b", "c", "d", None)}
    # It goes on until a worker has woken to find its message gone.
    for round in count():
        for group, numbers in sent.items():
            for _ in range(4):
                numbers.append(len(numbers))
                queue.send(numbers[-1], group=group, delay=None if group else chance.random())
        time.sleep(chance.random() / 3)
        victim = chance.randrange(3)
        if round % 2:
            alive[victim].kill()
            alive[victim].join()
            alive[victim] = workers.start(db.url, aio=victim == 1)
        else:
            os.kill(alive[victim].pid, signal.SIGSTOP)
            time.sleep(2 * VISIBILITY)
            os.kill(alive[victim].pid, signal.SIGCONT)
        if round >= 5 and (db.kind == "sqlite" or workers.logged("stale write refused")):
            break
        assert round < 40
    before = {each.name: each.next_at.timestamp() * 10 for each in queue.schedules()}
    assert queue.unschedule("free") and queue.unschedule("ordered")
    drain(queue)
    for worker in alive:
        worker.terminate()
        worker.join(60)
    assert [worker.exitcode for worker in alive] == [0] * 3

    done = committed(db)
    assert sorted(done.pop("None")) == sent.pop(None)
    for name, step, slots in [
        ("free", 2, sorted(done.pop("free"))),
        ("ordered", 5, done.pop("ordered")),
    ]:
        assert slots == list(range(slots[0], slots[-1] + 1, step))
        assert slots[0] <= began + step + 1 and slots[-1] >= before[name] - step - 0.5
    assert (done, queue.dead_letters()) == (sent, [])


def test_workers_ride_out_a_crash_of_the_database(workers):
    with Postgres() as server:
        db = Db(server.database_url())
        queue = SqlQueue(db.url, "jobs")
        for number in range(15):
            queue.send(number, group="a")
        alive = [workers.start(db.url, aio=aio) for aio in (False, True)]
        wait_for(db.notes)
        server.kill()
        wait_for(lambda: workers.logged("worker cannot use the database"))
        server.start()
        queue.send(15, group="a")
        drain(queue)
        assert committed(db) == {"a": list(range(16))}
        assert [worker.exitcode for worker in alive] == [None, None]
        queue.close()
