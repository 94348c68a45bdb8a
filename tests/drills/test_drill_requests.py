"""What a drill shows of a request, and what it makes of the requests around a freeze."""

import time
from functools import partial

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator._drills.causes import likely_cause
from coordinator._drills.decoders import decoder_for
from coordinator._drills.service import Resource
from coordinator._drills.statements import of_sql
from coordinator._drills.traffic import ConnectionTap, Traffic
from coordinator._drills.user_commands import Redactor
from coordinator._servers import Relay


def shown(statements):
    return "; ".join(each.text for each in statements if each.text)


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "INSERT INTO t VALUES ('it''s; x', -1.5e-3, 0xAB), (E'y', $1, NULL)",
            "INSERT INTO t VALUES (?, ?, ?), ...",
        ),
        (
            "update `t1` set paid = true where a is not null",
            "update `t1` set paid = ? where a is not null",
        ),
        (
            "/* app=shop */ SELECT a FROM t WHERE b IN (1, 2,3) -- 42\n",
            "SELECT a FROM t WHERE b IN (?)",
        ),
        ('SELECT "secret"', "SELECT ?"),
        ('SELECT "a secret", b', "SELECT ..."),
        (r"SELECT 'a\', secret, \'b'", "SELECT ..."),
        ("SELECT $tag$ secret $tag$", "SELECT ..."),
        ("SELECT 1 /* it's */, 'secret'", "SELECT ? ..."),
        ("SELECT 1--'\nsecret'", "SELECT ? ..."),
        ("SELECT 'cut off in the secret", "SELECT ..."),
        ("ALTER ROLE shop PASSWORD secret; SET x = secret", "ALTER; SET"),
        ("secret", ""),
    ],
)
def test_only_what_is_surely_no_value_is_shown(sql, expected):
    assert shown(of_sql(sql.encode(), quotes_names=False)) == expected


@given(st.lists(st.sampled_from(["'", '"', "\\", "secret", ";", "\n", "--", "/*", "*/", "$$"])))
def test_no_quoted_text_is_shown_however_a_driver_escapes_it(parts):
    value = "".join(parts)
    for quoted in (value.replace("'", "''"), value.replace("\\", "\\\\").replace("'", "\\'")):
        sql = f"UPDATE t SET a = '{quoted}', b = 'secret'"
        assert "secret" not in shown(of_sql(sql.encode(), quotes_names=True))


def packet(number, body):
    return len(body).to_bytes(3, "little") + bytes([number]) + body


@pytest.mark.parametrize(
    ("scheme", "pieces", "expected"),
    [
        (
            "mysql",
            [packet(1, bytes(32) + b"SELECT secret"), packet(0, b"\3DELETE FROM t")],
            "DELETE FROM t",
        ),
        ("mysql", [packet(1, b"\0\x08" + bytes(30)), packet(0, b"\3SELECT secret")], ""),
        (
            "postgresql",
            [b"\0\0\0\x08\x04\xd2\x16\x2f", b"\x16\3\1\2\0", b"Q\0\0\0\x0dSELECT a\0"],
            "",
        ),
        ("redis", [b"*2\r\n$4\r\nAUTH\r\n$1\r\np\r\n*2\r\n$4\r\nincr\r\n$1\r\nk\r\n"], "INCR"),
        (
            "http",
            [b"POST /v1/charges/42?key=k HTTP/1.1\r\nA: b\r\n\r\n", b"c"],
            "POST /v1/charges/...",
        ),
        ("http", [b"GET /T0ken HTTP/1.1\r\n\r\n"], "GET /..."),
        ("amqp", [b"SELECT secret"], ""),
    ],
)
def test_logins_tls_and_arguments_are_never_shown(scheme, pieces, expected):
    read = decoder_for(scheme)
    assert shown(each for piece in pieces for each in read(piece)) == expected


@pytest.fixture
def connect(database):
    """Connect as a node, through a relay. `connect.traffic` has what was sent."""
    resource, traffic = Resource.parse(f"DB={database}"), Traffic()
    taps = {node: partial(ConnectionTap, traffic, node, "DB", "postgresql") for node in "ab"}
    with psycopg.connect(database) as db:
        db.execute("CREATE TABLE pay (card text); CREATE TABLE coordinator_fence ()")
    with Relay(resource.endpoint, tap=taps["a"]) as a, Relay(resource.endpoint, tap=taps["b"]) as b:

        def connect(node, **options):
            return psycopg.connect(resource.via({"a": a, "b": b}[node].port), **options)

        connect.traffic = traffic
        yield connect


def test_a_prepared_statement_keeps_its_name_and_a_long_value_is_not_read_as_one(connect):
    with connect("a", autocommit=True, prepare_threshold=0) as db:
        for card in ("secret", "Q;SELECT secret;" * 20_000):
            db.execute("INSERT INTO pay VALUES (%s)", [card])
    texts = [request.text for request in connect.traffic.since(1, "a") if request.text]
    assert texts == ["INSERT INTO pay VALUES (?)"] * 2


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ([], ["plain pay"], "an unfenced write"),
        (["open pay"], ["open commit"], "an unfenced write"),
        (["open fence"], ["plain pay"], "a write through a second connection"),
        (["open fence", "open pay", "open commit"], [], "an effect outside once"),
        (["open fence", "open pay"], ["open rollback"], ""),
    ],
)
def test_the_likely_cause(connect, before, after, cause):
    sql = {"pay": "INSERT INTO pay VALUES ('4242')", "fence": "SELECT FROM coordinator_fence"}
    with (
        connect("a") as in_transaction,
        connect("a", autocommit=True) as plain,
        connect("b") as new,
    ):

        def send(steps):
            for name, step in map(str.split, steps):
                (plain if name == "plain" else in_transaction).execute(sql.get(step, step))

        send(before)
        replaced = time.monotonic()
        new.execute(sql["pay"])
        new.commit()
        send(after)
        sent = [connect.traffic.since(1, node) for node in "ab"]
        assert likely_cause(*sent, replaced).partition(".")[0].partition(",")[0] == cause


def test_a_secret_variable_is_hidden_and_the_current_folder_is_not(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    monkeypatch.setenv("PWD", "/srv/shop")
    assert Redactor([])("/srv/shop: {'PASSWORD': 'hunter2'}") == "/srv/shop: {'PASSWORD': '***'}"


def test_a_known_password_is_hidden_wherever_it_is_printed():
    redact = Redactor(["postgresql://shop:p%40ss@db/x"])
    text = "p@ss, p%40ss, redis://:other@host and PASSWORD=third"
    assert redact(text) == "***, ***, redis://:***@host and PASSWORD=***"
