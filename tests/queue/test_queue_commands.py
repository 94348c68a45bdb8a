"""Operating a queue: `coordinator queue`, `coordinator work`, and the metrics."""

import json
import os
import secrets
import sys
from contextlib import closing
from dataclasses import replace
from importlib.resources import files
from urllib.request import urlopen

import pytest
from prometheus_client import CollectorRegistry
from sqlalchemy import inspect

from coordinator import ConfigError, metrics
from coordinator._cli import main
from coordinator.queue import QueueAdmin, QueueStats, SqlQueue
from tests.support import wait_for
from tests.support.databases import only_postgresql, only_sqlite
from tests.support.queues import bodies, pass_time, serving


@pytest.fixture
def run(capsys):
    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return ended.value.code or 0, out, err

    return run


@pytest.fixture
def busy(db):
    """Two dead letters, one message running, two in line behind it for ten minutes, one delayed."""

    def fail(message):
        raise KeyError("\x1b[2J")

    with closing(SqlQueue(db.url, "jobs", attempts=1, visibility="1h")) as queue:
        for key in ("first", "second"):
            queue.send({"to": key}, key=key)
            queue.handle(fail)
        for number in range(3):
            queue.send(number, group="g")
        queue.send("later", delay="1d")
        queue.receive()
        pass_time(db, 600_000)
        yield queue


def test_every_message_is_counted_once(db, busy):
    SqlQueue(db.url, "another").send(1)
    with closing(QueueAdmin(db.url)) as admin:
        another, jobs = admin.queues()
        assert admin.stats("empty") == QueueStats("empty", 0, 0, 0, 0, 0.0)
        registry = CollectorRegistry()
        metrics.register_queues(admin, registry)
        names = ("depth", "running", "delayed", "dead_letters", "oldest_due_seconds")
        *counts, age = (
            registry.get_sample_value(f"coordinator_queue_{name}", {"queue": "jobs"})
            for name in names
        )
    assert (another.name, another.depth, counts) == ("another", 1, [2, 1, 1, 2])
    for stats in (jobs, busy.stats()):
        assert replace(stats, oldest_due_seconds=0) == QueueStats("jobs", 2, 1, 1, 2)
        assert 600 <= stats.oldest_due_seconds < 900 and 600 <= age < 900


def test_dead_letters_are_listed_resent_and_discarded(db, busy, run):
    where = ("queue", "jobs", "--database", db.url)
    code, out, _ = run(*where)
    header, row, _, _, first, _ = out.splitlines()
    assert header.split() == ["QUEUE", "DEPTH", "OLDEST", "RUNNING", "DELAYED", "DEAD"]
    assert (code, row.split()[:2], row.split()[3:]) == (0, ["jobs", "2"], ["1", "1", "2"])
    assert '{"to": "first"}' in first and "KeyError" in first and "\x1b" not in out
    one, two = (each["id"] for each in json.loads(run(*where, "--json")[1])["dead_letters"])

    assert run("queue", "other", "--database", db.url, "--discard", one)[0] == 1
    code, out, err = run(*where, "--resend", one, "--discard", two, "--discard", 999)
    assert (code, out) == (1, f"Resent {one}.\nDiscarded {two}.\n")
    assert "has no dead letter 999" in err
    assert (busy.dead_letters(), bodies(busy)) == ([], [{"to": "first"}])


@only_sqlite
def test_a_deeply_nested_dead_letter_is_listed_as_json(db, run):
    body = json.loads("[" * 600 + "]" * 600)
    with closing(SqlQueue(db.url, "jobs", attempts=1)) as queue:
        queue.send(body)
        queue.handle(lambda message: 1 / 0)
    code, out, err = run("queue", "jobs", "--database", db.url, "--json")
    assert code == 0, err
    assert [letter["body"] for letter in json.loads(out)["dead_letters"]] == [body]


@only_sqlite
def test_an_operator_does_not_take_a_message_with_attempts_left_for_dead(db):
    queue = SqlQueue(db.url, "jobs", attempts=9)
    queue.send(1)
    for _ in range(6):
        (message := queue.receive()).extend(0)
    admin = QueueAdmin(queue)
    assert (admin.dead_letters("jobs"), admin.discard("jobs", message.id)) == ([], False)


def test_looking_creates_no_table(db, run):
    assert run("queue", "--database", db.url) == (
        0,
        "No queue in this database holds a message.\n",
        "",
    )
    assert run("queue", "jobs", "--database", db.url)[0] == 0
    assert inspect(db.admin).get_table_names() == ["entry"]


def test_a_database_that_cannot_be_read_shows_in_the_metrics(tmp_path):
    registry = CollectorRegistry()
    metrics.register_queues(QueueAdmin(f"sqlite:///{tmp_path}/no/such.db"), registry, name="jobs")
    assert registry.get_sample_value("coordinator_queue_up") == 0


JOBS = """
import os, pathlib, time
from coordinator.queue import SqlQueue

queue = SqlQueue(os.environ["URL"], "jobs", visibility="1h")

def remind(message):
    pathlib.Path("started").touch()
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


def test_bad_commands_say_what_to_do(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("URL", url := f"sqlite:///{tmp_path}/q.db")
    (tmp_path / "q.db").touch()
    (tmp_path / "two_queues.py").write_text(JOBS + "other = SqlQueue(os.environ['URL'], 'b')")
    (tmp_path / "broken_jobs.py").write_text("1 / 0")
    for args, words in [
        (["queue"], "pass --database"),
        (["queue", "--database", "sqlite:///typo.db"], "there is no database"),
        (["queue", "--database", url, "--resend", 1], "name the queue"),
        (["queue", "a b", "--database", url], "bad queue name"),
        (["queue", "a", "--database", url, "--resend", 1, "--discard", 1], "choose one"),
        (["work", "two_queues"], "write MODULE:ATTRIBUTE"),
        (["work", "two_queues.py:remind"], "write MODULE:ATTRIBUTE"),
        (["work", "broken_jobs:remind"], "ZeroDivisionError"),
        (["work", "two_queues:nope"], "has no 'nope'"),
        (["work", "two_queues:queue"], "name the function"),
        (["work", "two_queues:remind"], "several queues (queue, other): name one with --queue"),
        (["work", "two_queues:remind", "--queue", "os"], "is not a queue"),
        (["work", "two_queues:os", "--queue", "other"], "expected a function"),
        (["work", "two_queues:remind", "--queue", "other", "--concurrency", 0], "bad concurrency"),
    ]:
        code, _, err = run(*args)
        assert code == 2 and words in err, args


@only_sqlite
def test_work_serves_metrics_and_drains_on_sigterm(db, queue, sandbox):
    (sandbox.folder / "jobs.py").write_text(JOBS)
    queue.send(1)
    queue.send(2)
    address, log = f"127.0.0.1:{sandbox.port()}", sandbox.folder / "log"
    command = [
        sys.executable,
        "-P",
        "-m",
        "coordinator",
        "work",
        "jobs:remind",
        "--listen",
        address,
    ]
    worker = sandbox.spawn(command, log, env={**os.environ, "URL": db.url})
    wait_for((sandbox.folder / "started").exists, 120)
    with urlopen(f"http://{address}/metrics") as reply:
        assert 'coordinator_queue_running{queue="jobs"} 1.0' in reply.read().decode()
    worker.terminate()
    wait_for(lambda: "worker draining" in log.read_text())
    (sandbox.folder / "go").touch()
    assert (worker.wait(60), bodies(queue)) == (0, [2])


DJANGO_JOBS = """
from django.contrib.contenttypes.models import ContentType  # Only once Django is set up.
from django.db import connection
from coordinator.queue import SqlQueue
from settings import URL

queue = SqlQueue(URL, "jobs", attempts=20)

def note(message):
    with connection.cursor() as cursor:
        if message.attempt == 1:
            cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        cursor.execute("INSERT INTO entry (note) VALUES (%s)", [message.body])
"""


@only_postgresql
def test_work_sets_up_django_and_replaces_a_handlers_broken_connection(db, queue, sandbox):
    url = db.by()
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.database, "HOST": url.host}
    database |= {"PORT": url.port, "USER": url.username, "PASSWORD": url.password}
    (sandbox.folder / "jobs.py").write_text(DJANGO_JOBS)
    (sandbox.folder / "settings.py").write_text(
        f"URL = {db.url!r}\nDATABASES = {{'default': {database}}}\n"
        "INSTALLED_APPS = ['django.contrib.contenttypes']"
    )
    queue.send("done")
    command = [sys.executable, "-P", "-m", "coordinator", "work", "jobs:note", "--backoff", "50ms"]
    environment = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}
    sandbox.spawn(command, sandbox.folder / "log", env=environment)
    assert wait_for(db.notes, 120) == ["done"]


@only_postgresql
def test_a_role_that_cannot_migrate_is_told_what_to_apply_and_keeps_the_rest(db, caplog):
    with db.admin.connect() as conn:
        for part in ("base", "queue"):
            script = files("coordinator") / f"fences/ddl/postgresql/{part}.sql"
            conn.connection.execute(script.read_text())
    role, seen = f"app_{secrets.token_hex(4)}", []
    db.sql(f"CREATE ROLE {role} LOGIN")
    db.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    with closing(SqlQueue(db.by(username=role), "jobs", attempts=1)) as limited:
        for act in (lambda: limited.send(1, group="g"), lambda: limited.schedule("s", 1, every=1)):
            with pytest.raises(ConfigError, match=r"apply .*/0003_groups_and_schedules\.sql"):
                act()
        assert limited.send(1, key="k", delay="1h") and limited.cancel("k")
        assert limited.send(1, key="k") and limited.handle(lambda message: 1 / 0)
        assert limited.resend(limited.dead_letters()[0]) and limited.stats().depth == 1

        # Its owner migrates, and grants nothing. The role still lets each group move on.
        with serving(limited, lambda message: seen.append(message.body), concurrency=2):
            wait_for(lambda: seen == [1])
        assert "no groups or schedules" in caplog.text
        with closing(SqlQueue(db.url, "jobs")) as owner:
            owner.send(2, group="g")
            owner.send(3, group="g")
            owner.receive().extend(0)
            assert bodies(SqlQueue(db.by(username=role), "jobs")) == [2]
            assert bodies(owner) == [3]
