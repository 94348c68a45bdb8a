import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "coordinator"]


def pytest_collection_modifyitems(config, items):
    """CI has no time for the tests marked `thorough`. `make service-drills` runs them."""
    if not config.getoption("markexpr"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture
def environment(sandbox):
    """Whatever the drill leaves in the temporary folder, or running, can be traced to it."""
    (sandbox.folder / "tmp").mkdir()
    sandbox.folder.chmod(0o755)
    return os.environ | {"TMPDIR": str(sandbox.folder / "tmp")}


def leftovers(environment):
    found = list(Path(environment["TMPDIR"]).iterdir())
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"TMPDIR={environment['TMPDIR']}".encode() in (process / "environ").read_bytes():
                found.append(process)
        except OSError:
            continue
    return found


@pytest.fixture
def run(environment, tmp_path):
    def run(*arguments, status=0, answer=""):
        done = subprocess.run(
            [*COMMAND, *arguments],
            env=environment,
            cwd=tmp_path,
            input=answer,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr + done.stdout
        assert not leftovers(environment)
        return done.stderr if status == 2 and not done.stdout else done.stdout

    return run


@pytest.fixture
def drill(run):
    """Run a drill, and return its result as JSON."""
    return lambda *arguments, **more: json.loads(run("drill", "--json", *arguments, **more))


@pytest.fixture
def gateway(environment, tmp_path):
    """A payment gateway at $GATEWAY_URL. It adds the body of each charge to the file `charges`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with charges.open("ab") as file:
                file.write(body + b"\n")
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    (charges := tmp_path / "charges").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment["GATEWAY_URL"] = f"http://shop:hunter2@127.0.0.1:{server.server_port}"
        yield charges
        server.shutdown()
