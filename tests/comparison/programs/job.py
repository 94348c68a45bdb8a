"""The billing job's own work, which every contestant calls: debit, prepare, invoice.

Each of the three stops to tell the comparison where it is, so that a fault meets every contestant
at the same line, however busy the machine is.
"""

import os
import signal
import sys
import threading
import time

from sqlalchemy import text

NODE = os.environ["NODE"]
DATABASE = os.environ["DATABASE"]
ZOOKEEPER = os.environ["ZOOKEEPER"]
EVERY = int(os.environ["EVERY"])
TTL = int(os.environ["TTL"])

_WORK = 0.1
_asking = threading.Lock()
_began = {}


def supervise():
    """Returns in a child process. If that is killed, SIGUSR1 makes another.

    So a restart imports nothing. On a busy machine imports take seconds, which would count against
    a contestant that recovers only when its node is back.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    while os.fork():
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
            sys.exit("the node ended by itself")
        signal.sigwait([signal.SIGUSR1])


def period_at(moment):
    return int(moment.timestamp()) // EVERY


def debit(tx, period):
    _write(tx, "debit", period)


def prepare(period):
    _work("prepare", period)


def invoice(tx, period):
    _write(tx, "invoice", period)


def _write(tx, step, period):
    began = _began.setdefault(period, time.time())
    tx.execute(
        text("INSERT INTO entry VALUES (:period, :step, :node, :began)"),
        {"period": period, "step": step, "node": NODE, "began": began},
    )
    _work(step, period)


def _work(place, period):
    with _asking:
        print(place, period, os.getpid(), flush=True)
        sys.stdin.readline()
    time.sleep(_WORK)
