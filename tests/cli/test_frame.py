"""What every command shares: help, errors, logs and completion."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import click
import pytest

from coordinator import _cli
from coordinator._cli import operating
from coordinator._cli.fences import open_fence
from tests.support import wait_for

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def run(*command, **variables):
    env = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)


def test_help_loads_nothing_heavy():
    result = run(sys.executable, "-X", "importtime", "-m", "coordinator", "--help")
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "token-floor" in result.stdout and "click" in loaded
    assert not loaded & {"asyncio", "rich", "structlog", "coordinator._election", "sqlalchemy"}


def test_version(cli):
    assert re.fullmatch(r"coordinator \d+\.\d+\S*\n", cli("--version").out)


@pytest.mark.parametrize("name", _cli.COMMANDS)
def test_each_command_has_examples_that_use_real_options_and_is_documented(cli, name):
    result = cli(name, "--help")
    assert result.code == 0
    examples = re.findall(rf"^ +coordinator {name}\b(.*?)(?: -- | \| |$)", result.out, re.M)
    params = _cli.cli.get_command(None, name).params
    options = {o for p in params if isinstance(p, click.Option) and not p.hidden for o in p.opts}
    assert "Examples:" in result.out and examples
    assert set(re.findall(r"--[a-z-]+", " ".join(examples))) <= options
    assert all(p.help for p in params if isinstance(p, click.Option) and not p.hidden)
    assert f"`{name}`" in (ROOT / "docs/cli.md").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("status", "sqlite:///"),
        ("stats", "No such command"),
        ("--url memory:// status", "after the command's name"),
        ("status --url nope://host", "no back end handles"),
        ("status --url memory:// --ttl soon", "bad --ttl 'soon'"),
        ("status --url memory:// --ttl 1ms", "impossible ttl"),
        ("status a/b --url memory://", "bad election name"),
        ("status etcd://user:hunter2@host --url memory://", "bad election name"),
        ("status a etcd://user:hunter2@host --url memory://", "extra argument"),
        ("status etcd://user:it's-hunter2@host --url memory://", "bad election name"),
        ("status a redis://host?password=it's-hunter2 --url memory://", "extra argument"),
        ("status --url etcd://user:hunter2@host:port", "bad host or port"),
        ("history a --url memory:// --since yesterday", "bad --since"),
        ("history a --url memory:// --since 20261326", "looks like a date"),
        ("history a --url memory:// --until 1798000000", "or a Unix time"),
        ("trigger a --url memory://", "TASK"),
        ("trigger a b --url memory:// --slot yesterday", "bad --slot"),
        ("logs a b --url memory:// --slot 0001-01-01T00:00+01:00", "bad --slot"),
        ("pause a --url memory:// --for ever", "bad --for"),
        ("status --url memory:// --check --watch", "one of them"),
        ("token-floor a --url memory://", "no fence"),
        ("token-floor a --url memory:// --fence oracle://user:hunter2@host", "bad fence URL"),
        ("token-floor a --url memory:// --fence file://relative", "bad fence URL"),
        ("token-floor a --url memory:// --fence python:os:nothing", "cannot import"),
        ("token-floor a --url memory:// --fence python:os:getcwd", "not a fence"),
        ("run a --url memory:// --listen 9464 -- true", "HOST:PORT"),
    ],
)
def test_bad_input_is_one_line(cli, args, message):
    result = cli(*args.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err and "hunter2" not in result.err


def test_a_bug_is_one_line_too(cli, monkeypatch):
    monkeypatch.setattr(operating.Admin, "status", lambda *args: {}["oops"])
    result = cli("status", "--url", "memory://")
    assert (result.code, result.err.count("\n")) == (70, 1)
    assert "KeyError" in result.err


@pytest.mark.parametrize("command", ["status", "history a", "pause a", "token-floor a"])
def test_a_mistyped_sqlite_path_is_not_an_empty_cluster(cli, tmp_path, command):
    args = ["--fence", f"file://{tmp_path}"] * command.startswith("token")
    result = cli(*command.split(), *args, "--url", f"sqlite:///{tmp_path}/typo.db")
    assert result.code == 2 and "typo.db" in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["etcd", "zk", "postgresql", "redis"])
@pytest.mark.parametrize("silent", [False, True], ids=["refused", "silent"])
def test_a_store_that_is_down_is_named(cli, monkeypatch, scheme, silent):
    monkeypatch.setattr(operating, "LIMIT", 0.5)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if silent:
            server.listen()
        endpoint = f"127.0.0.1:{server.getsockname()[1]}"
        result = cli("status", "--url", f"{scheme}://user:hunter2@{endpoint}/0")
    assert (result.code, result.out) == (69, "")
    assert endpoint in result.err and "hunter2" not in result.err


def test_status_leaves_half_of_its_ten_seconds_for_a_slow_start(cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = cli("status", "--url", f"etcd://127.0.0.1:{server.getsockname()[1]}")
    assert result.code == 69 and "after 5s" in result.err


def test_fences_from_urls(tmp_path):
    urls = [f"sqlite:///{tmp_path}/a.db", "postgresql://h/db", "redis://h/0", "FILE:///a%20b"]
    kinds = [type(open_fence(url)).__name__ for url in urls]
    assert kinds == ["SqlFence", "SqlFence", "RedisFence", "FileFence"]
    assert "/a b" in repr(open_fence(urls[-1]))


LOGGING = """
import logging, sys
from coordinator._cli.log_format import configure
from coordinator._runtime.events import Events
for style, level in ("json", "info"), ("text", "info"), ("text", "debug"):
    configure(style, level)
    logging.getLogger("kazoo").debug("password")
    try:
        1 / 0
    except Exception as error:
        Events("a").emit(30, "run failed", exc_info=error, token=7, output="x\\n\\x1b[2J")
"""


def test_logs_are_one_safe_line_each_on_standard_error():
    result = run(sys.executable, "-c", LOGGING)
    as_json, text, _, *traceback = result.stderr.splitlines()
    expected = {"event": "run failed", "level": "warning", "node": "a", "token": 7}
    assert json.loads(as_json).items() >= {**expected, "output": "x\n\x1b[2J"}.items()
    assert "run failed" in text and "token=7" in text and "ZeroDivisionError" in text
    assert "Traceback" in traceback[0]
    assert result.stdout == "" and "\x1b" not in result.stderr and "password" not in result.stderr


def test_completion_in_bash():
    script = """
    eval "$(_COORDINATOR_COMPLETE=bash_source coordinator)"
    function=$(complete -p coordinator | sed 's/.*-F \\([^ ]*\\).*/\\1/')
    for line in "h" "status --wa" "history a --outcome s"; do
        COMP_WORDS=(coordinator $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
        $function coordinator; echo "${COMPREPLY[@]}"
    done
    """
    result = run("bash", "-c", script)
    assert result.stdout.splitlines() == ["history handover", "--watch", "succeeded skipped"]


@pytest.mark.parametrize("store", ["etcd"], indirect=True)
def test_watch_prints_each_change_until_interrupted(url, service, sandbox):
    log = sandbox.folder / "watch.log"
    _, first = service(url, "a")
    service(url, "b")
    watching = sandbox.spawn([BIN / "coordinator", "status", "--watch", "--json"], log)

    def leaders():
        lines = log.read_text().split("\n")[:-1]
        return [json.loads(line)["elections"][0]["leader"]["node"] for line in lines]

    assert wait_for(leaders, 60) == ["a"]
    first.leave()
    wait_for(lambda: leaders()[-1] == "b")
    watching.send_signal(signal.SIGINT)
    assert watching.wait(30) == 130
    assert "Traceback" not in log.read_text()
