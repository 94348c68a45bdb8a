"""What `DjangoFence` costs a run's ORM code, and the code beside it.

Both sides use one connection, and take turns so that they meet the same load. For the bare
side, the fence's execute wrapper is taken off that connection.
"""

import time
from contextlib import contextmanager

from django.db import connection, models, transaction

from coordinator import testing
from coordinator._servers import MySql, Postgres
from coordinator.fences import DjangoFence
from tests.django.project import alias


class Account(models.Model):
    balance = models.BigIntegerField(default=0)

    class Meta:
        app_label = "bench"


class Line(models.Model):
    note = models.TextField()

    class Meta:
        app_label = "bench"


def one_update(account=1, amount=1):
    Account.objects.filter(pk=account).update(balance=models.F("balance") + amount)


@transaction.atomic
def transfer():
    one_update(1, -1)
    one_update(2, 1)
    Line.objects.create(note="transfer")


def run(bench):
    for fsync in ("on", "off"):
        with Postgres(settings={"fsync": fsync}) as server, alias(server.database_url()):
            measure(bench, f"postgresql, fsync {fsync}")
    with MySql() as server, alias(server.database_url()):
        measure(bench, "mariadb")


def measure(bench, store):
    def compare(what, work, at_least):
        ours, bare = [], []
        for turn in range(bench.size(600, 8)):
            if turn % 4 in (0, 3):  # Each side goes first as often as the other.
                ours.append(rate(work))
            else:
                with unwrapped():
                    bare.append(rate(work))
        peer = ("no fence", bare)
        bench.record(f"Django: {what}", ours, "tx/s", store=store, peer=peer, at_least=at_least)

    def task(_):
        compare("a transfer in atomic()", transfer, 0.7)
        compare("one UPDATE in autocommit", one_update, None)

    shop = DjangoFence()
    with connection.schema_editor() as editor:
        editor.create_model(Account)
        editor.create_model(Line)
    Account.objects.bulk_create(Account(pk=number) for number in range(1, 100))
    testing.run(task, fences=[shop])
    compare("a transfer outside a run", transfer, 0.98)


def rate(work):
    began = time.perf_counter()
    work()
    return 1 / (time.perf_counter() - began)


@contextmanager
def unwrapped():
    wrapper = connection.execute_wrappers.pop()
    yield
    connection.execute_wrappers.append(wrapper)
