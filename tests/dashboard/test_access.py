"""Who gets an answer, and who can change anything."""

import asyncio
import re
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from coordinator import Conflict, Coordinator
from coordinator.admin import Admin, CancelResult
from coordinator.dashboard import create_app
from coordinator.dashboard._controls import perform
from tests.dashboard.conftest import TOKEN
from tests.support import wait_for

PAUSE = "/controls/pause?election=e"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def url(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    with Coordinator(url, node="<leader>", ttl=60) as co:
        co.election("e").wait(60)
        yield url


def paused(url):
    with Admin(url) as admin:
        return admin.status("e").elections[0].paused


def ask(address, path="/", form=None, **headers):
    if form is not None:
        headers["Content-Type"] = "application/x-www-form-urlencoded"
    with closing(HTTPConnection(address.removeprefix("http://"), timeout=60)) as connection:
        connection.request("GET" if form is None else "POST", path, form, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def test_by_default_it_is_read_only_and_answers_no_other_site(dashboard, url):
    address = dashboard(url)
    assert "&lt;leader&gt;" in ask(address).text
    assert "frame-ancestors 'none'" in ask(address).headers["Content-Security-Policy"]
    assert ask(address, Host="localhost:1").status == 200
    for host in ("shop.invalid", "localhost.shop.invalid", "127.0.0.1.shop.invalid", "192.0.2.1"):
        assert ask(address, Host=host).status == 400
    for origin in ("http://shop.invalid", "null", "http://127.0.0.1:1"):
        assert ask(address, Origin=origin).status == 403
    assert ask(address, **{"X-Forwarded-For": "192.0.2.1"}).status == 403
    assert ask(address, PAUSE, "", Origin=address).status == 403
    assert not paused(url)
    for path in ("/elections/f", "/elections/e/tasks/t", "/elections/%00", "/queues/q"):
        assert ask(address, path).status == 400, path
    assert ask(address, "/elections/e?page=99999999999999999999&span=x&concerns=-1").status == 200


def test_a_change_needs_the_token_and_the_same_origin(dashboard, url, tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    address = dashboard(
        url, "--controls", "--token-file", tmp_path / "token", "--host", "Ops.invalid"
    )
    for path in ("/", "/elections/e", "/elections/e/tasks/t", "/queues/q", PAUSE):
        refused = ask(address, path, Authorization="Bearer wrong")
        assert refused.status == 401 and "leader" not in refused.text
    assert ask(address, PAUSE, "", Origin=address).status == 401
    assert ask(address, "/sign-in", "name=x&token=%C3%A9", Origin=address).status == 401
    assert ask(address, Host="ops.invalid", **BEARER).status == 200
    assert ask(address, Host="shop.invalid", **BEARER).status == 400

    set_cookie = ask(address, "/sign-in", f"token={TOKEN}", Origin=address).headers["Set-Cookie"]
    assert TOKEN not in set_cookie and "httponly" in set_cookie and "samesite=strict" in set_cookie
    cookie = set_cookie.partition(";")[0]
    assert ask(address, PAUSE, Cookie=cookie).status == 200
    assert ask(address, PAUSE, "", Cookie=cookie).status == 403
    assert ask(address, PAUSE, "", Cookie=cookie, Origin="http://127.0.0.1:1").status == 403
    assert ask(address, PAUSE, "reason=" + "x" * 20_000, **BEARER).status == 413
    assert not paused(url)
    assert ask(address, PAUSE, "", Cookie=cookie, Origin=address).status == 303
    assert paused(url)


def test_a_run_that_waits_for_its_retry_can_be_cancelled(dashboard, tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    with Coordinator(url, ttl=60) as co, Admin(url, timeout=60) as admin:
        election = co.election("e")
        election.task(name="t", manual=True, attempts=1000, retry_on=[KeyError])(lambda _: {}[0])
        election.wait(60)
        address = dashboard(url, "--controls", token=TOKEN)
        admin.trigger("e", "t")
        wait_for(lambda: admin.history("e", outcomes=["failed"]).runs[2:], 60)
        assert "Cancel the run" in ask(address, "/elections/e/tasks/t", **BEARER).text
        assert ask(address, "/controls/cancel?election=e&task=t", "", **BEARER).status == 303
        assert "Cancel the run" not in ask(address, "/elections/e/tasks/t", **BEARER).text


def test_a_cancel_that_comes_too_late_says_so():
    class TooLate:
        async def cancel(self, *_, **__):
            return CancelResult("e", (SimpleNamespace(cancelled=False, outcome="succeeded"),))

    with pytest.raises(Conflict, match=r"nothing was cancelled.*succeeded"):
        asyncio.run(perform("cancel", {"election": "e", "task": "t"}, "ada", TooLate(), None))


def test_a_token_alone_allows_no_change(dashboard, url):
    assert ask(dashboard(url, token=TOKEN), PAUSE, "", **BEARER).status == 403
    assert not paused(url)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--controls"], "need a token"),
        (["--listen", "0.0.0.0:0"], "needs a token"),
        (["--listen", "8377"], "write HOST:PORT"),
        (["--token-file", "starts"], "16 printable characters"),
    ],
)
def test_what_is_unsafe_is_refused_at_the_start(dashboard, options, says):
    done = dashboard.fleet.call("dashboard", "--url", "memory://", *options)
    assert (done.returncode, done.stdout) == (2, "") and says in done.stderr


def test_it_can_be_mounted(url):
    app, sent = Starlette(routes=[Mount("/ops", create_app(url))]), []
    scope = {"type": "http", "method": "GET", "path": "/ops/", "query_string": b""}
    scope |= {"headers": [(b"host", b"localhost")], "client": ("127.0.0.1", 1)}

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, None, send))
    links = re.findall(r'(?:href|src)="(/[^"]*)', sent[1]["body"].decode())
    assert "/ops/elections/e" in links and all(link.startswith("/ops/") for link in links)
