import os
import traceback
from datetime import UTC, timedelta, timezone
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from coordinator import ConfigError, Coordinator
from coordinator._model import seconds
from coordinator.admin import Admin
from coordinator.backend import Address
from coordinator.dashboard import create_app
from coordinator.fences import SqlFence


@pytest.fixture
def co(namespace):
    co = Coordinator(f"memory://{namespace}")
    yield co
    co.stop()


@pytest.mark.parametrize(
    ("url", "says"),
    [
        (None, "sqlite:///"),
        ("", "sqlite:///"),
        ("localhost:2379", "etcd://host:2379"),
        ("mongo://a/b", "no back end handles mongo://"),
        ("etcd://", "names no host"),
        ("etcd://a:port", "bad host or port"),
        ("etcd://a:70000", "bad host or port"),
        ("zk://a:2181,,b:2181", "bad host or port"),
        ("etcd://a/one/two", "bad namespace"),
        ("etcd://a/prod?tsl=true", "unknown option 'tsl'"),
    ],
)
def test_a_bad_url_says_what_to_write(url, says):
    with pytest.raises(ConfigError, match=says):
        Coordinator(url)


@pytest.mark.parametrize(
    "shape",
    [
        "etcd://u:{}@a:port",
        "etcd://u:{}/x@a",
        "etcd://u:x?{}@a",
        "etcd://u:x@{}@a:port",
        "etcd://u:123/{}@a",
        "etcd:/u:{}@a",
        "postgresql://u:{}/db",
        "u:{}@a",
        "nope://u:{}@a",
        "etcd://a/ns?password={}&nope=1",
        "etcd://a/ns?password=x@{}",
        "etcd://u:{}secret==@a:port",
    ],
)
def test_no_error_shows_a_password(shape):
    url = shape.format("hunter" + "2")
    with pytest.raises(ConfigError) as raised:
        Coordinator(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (2, 2),
        ("2.5", 2.5),
        ("500ms", 0.5),
        ("1h30m", 5400),
        (" 1H 30M ", 5400),
        ("2d", 172800),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations(given, expected):
    assert seconds(given, "ttl") == expected


@pytest.mark.parametrize(
    "ttl", [0, -1, 0.01, "10x", "", "s", "1h30", "-5s", True, None, float("nan"), 1e400, "2d"]
)
def test_a_bad_or_impossible_ttl(ttl):
    with pytest.raises(ConfigError, match="ttl"):
        Coordinator("memory://", ttl=ttl)


@pytest.mark.parametrize("name", ["", "a/b", "..", "-a", "a b", "é", "a\n", "a@1", "a" * 129, 7])
def test_a_bad_name(co, name):
    with pytest.raises(ConfigError, match="bad election name"):
        co.election(name)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({}, "one schedule"),
        ({"every": 1, "cron": "* * * * *"}, "one schedule"),
        ({"every": "1ms"}, "too short"),
        ({"cron": "61 * * * *"}, "bad cron expression '61"),
        ({"cron": "* * * * * * *"}, "5 fields or 6"),
        ({"cron": "60 * * * * *"}, "bad cron expression '60"),
        ({"every": 1, "jitter": "soon"}, "bad jitter 'soon'"),
        ({"every": 1, "manual": True}, "only when it is triggered"),
        ({"manual": True, "jitter": 1}, "only when it is triggered"),
        ({"cron": "0 0 30 2 *"}, "bad cron expression"),
        ({"cron": "@daily", "tz": "Mars/Olympus"}, "Mars/Olympus"),
        ({"cron": "@daily", "tz": "../etc/passwd"}, "unknown time zone"),
        ({"cron": "@daily", "tz": "Europe"}, "unknown time zone"),
        ({"cron": "@daily", "tz": timezone(timedelta(hours=1), "CET")}, "or a ZoneInfo"),
        ({"every": 1, "catch_up": "some"}, "catch_up"),
        ({"every": 1, "attempts": 0}, "attempts"),
        ({"every": 1, "timeout": -1}, "timeout"),
        ({"every": 1, "retry_on": ["KeyError"]}, "retry_on"),
        ({"every": 1, "name": "a/b"}, "bad task name"),
    ],
)
def test_a_bad_task(co, options, says):
    with pytest.raises(ConfigError, match=says):
        co.election("e").task(**{"name": "t", **options})(lambda run: None)


def test_a_task_that_could_never_run(co):
    def generator(run):
        yield

    task = co.election("e").task(every=1, name="t")
    with pytest.raises(ConfigError, match="one argument"):
        task(lambda: None)
    with pytest.raises(ConfigError, match="yields"):
        task(generator)


def test_a_duplicate_task(co):
    task = co.election("e").task(every=1, name="charge")
    task(lambda run: None)
    with pytest.raises(ConfigError, match="already has a task named 'charge'"):
        task(lambda run: None)


def test_the_same_election_twice(co):
    assert co.election("e") is co.election("e")
    with pytest.raises(ConfigError, match="other settings"):
        co.election("e", priority=1)


@pytest.mark.parametrize("value", ["x" * 300_000, {1, 2}, float("nan"), b"bytes"], ids=type)
def test_a_bad_value_changes_nothing(co, value):
    co.state.put("k", 1)
    with pytest.raises(ConfigError, match="state key 'k'"):
        co.state.put("k", value)
    with pytest.raises(ConfigError, match="state key 'k'"):
        co.state.update("k", lambda _: value)
    assert co.state.get("k") == 1


def test_a_store_and_a_fence_in_one_sqlite_file(tmp_path):
    url = f"sqlite:///{tmp_path}/one.db"
    with pytest.raises(ConfigError, match="use two files"):
        Coordinator(url).election("e", fences=[SqlFence(url)])


def test_a_url_is_not_a_fence(co):
    with pytest.raises(ConfigError, match="SqlFence"):
        co.election("e", fences=["postgresql://db/bank"])


def test_a_zone_does_not_move_an_interval_and_says_so(cluster, caplog):
    election, slots = cluster.coordinator("a", ttl="1h").election("e"), []
    election.task(every="1d", name="quiet")(lambda run: None)
    assert not caplog.records
    election.task(every="1d", tz="Europe/Rome", name="t")(slots.append)
    assert "tz has no effect" in caplog.text and "cron=" in caplog.text
    cluster.advance("25h")
    assert {run.scheduled_at.hour for run in slots} == {0}


@pytest.mark.parametrize(("tz", "hour"), [(ZoneInfo("Europe/Rome"), 5), (UTC, 6)])
def test_a_zone_may_be_an_object(cluster, tz, hour):
    runs = []
    election = cluster.coordinator("a", ttl="1h").election("e")
    election.task(cron="0 6 * * *", tz=tz, name="t")(runs.append)
    cluster.advance("7h")
    assert [run.scheduled_at.hour for run in runs] == [hour]


def test_a_task_decorator_without_a_schedule(co):
    with pytest.raises(ConfigError, match=r"task\(every="):
        co.election("e").task(lambda run: None)


@pytest.mark.parametrize("function", [partial(print, "hunter2"), lambda run: None])
def test_a_task_with_no_name_of_its_own(co, function):
    with pytest.raises(ConfigError, match=r"task\(name=") as raised:
        co.election("e").task(every=1)(function)
    assert "hunter2" not in str(raised.value)


def test_text_for_a_flag_gets_a_warning(co, caplog):
    co.election("e").task(every=1, name="t", overlap="false")(print)
    Coordinator("memory://", fast_failover="false")
    for option in ("overlap", "fast_failover"):
        assert f"{option}='false' is taken as True" in caplog.text


@pytest.mark.parametrize(
    "call",
    [
        lambda admin: SqlFence("sqlite:///bank.db", implicit="false"),
        lambda admin: create_app("memory://", token="t" * 16, controls="false"),
        lambda admin: admin.trigger("e", "t", wait="false"),
        lambda admin: admin.cordon("a", force="false"),
        lambda admin: admin.cordon("a", wait="false"),
        lambda admin: admin.uncordon("a", force="false"),
    ],
)
def test_text_for_any_other_flag_is_refused(namespace, call):
    with (
        Admin(f"memory://{namespace}") as admin,
        pytest.raises(ConfigError, match="'false': give True or False"),
    ):
        call(admin)


@pytest.mark.parametrize(("size", "says"), [(2**20, "over 64 KiB"), (None, "did not end")])
def test_a_password_file_that_does_not_end(tmp_path, monkeypatch, size, says):
    monkeypatch.setattr("coordinator._address.PASSWORD_PATIENCE", 0.05, raising=False)
    path = tmp_path / "secret"
    path.write_bytes(b"x" * size) if size else os.mkfifo(path)
    with pytest.raises(ConfigError, match=says):
        Address.parse(f"etcd://u@a?password_file={path}").password()


def test_a_password_file_as_windows_saves_it(tmp_path):
    (path := tmp_path / "secret").write_bytes("\ufeffs\u00e9cret \r\n".encode())
    assert Address.parse(f"etcd://u@a?password_file={path}").password() == "s\u00e9cret "


class Falsy(BaseException):
    def __len__(self):
        return 0

    def __str__(self):
        raise ValueError


def test_an_exception_that_is_falsy_and_cannot_be_shown_still_counts(cluster, caplog):
    election = cluster.coordinator("a").election("e")

    @election.on_elected
    def refuse(term):
        raise Falsy

    cluster.advance(0.01)
    assert "Falsy: (its message cannot be shown)" in caplog.text
