"""The compose files and `drill --docker` on the real engine that compose/test provides."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import docker
import psycopg
import pytest

from coordinator import Coordinator
from tests.support import wait_for
from tests.support.billing import audit, invoices

pytestmark = pytest.mark.timeout(900)

COMPOSE = Path(__file__).parents[2] / "compose"
DRILL = [sys.executable, "-m", "coordinator", "drill", "--docker", "--json"]


@pytest.fixture(scope="session", autouse=True)
def engine():
    assert "PRIVATE_ENGINE" in os.environ, "run these through compose/test"
    with contextlib.closing(docker.from_env()) as client:
        yield client


def inventory(engine):
    things = engine.containers.list(all=True, sparse=True), engine.networks.list()
    return {thing.id for kind in (*things, engine.volumes.list()) for thing in kind}


@pytest.fixture
def leaves_nothing(engine):
    """And harms nothing, not even another drill's container."""
    labels = {"coordinator.drill": "another"}
    bystander = engine.containers.run(
        "coordinator-service", "sleep 1h", labels=labels, network_mode="none", detach=True
    )
    before = inventory(engine)
    yield
    wait_for(lambda: inventory(engine) == before, 120)
    bystander.reload()
    assert bystander.status == "running"
    bystander.remove(force=True)


@pytest.mark.parametrize(
    ("scenario", "backend"),
    [
        *((s, b) for b in ("etcd", "zookeeper") for s in ("crash", "gc-pause", "partition")),
        ("pause-in-transaction", "etcd"),
        ("quorum-loss", "etcd"),
        ("store-member-loss", "zookeeper"),
        ("partition", "postgresql"),
        ("store-restart", "redis"),
        ("gc-pause", "sqlite"),
        ("rolling-restart", "sqlite"),
    ],
)
def test_a_drill_passes(scenario, backend, leaves_nothing):
    done = subprocess.run([*DRILL, scenario, "--backend", backend], stdout=subprocess.PIPE)
    assert done.returncode == 0, done.stdout.decode()
    assert json.loads(done.stdout)["passed"]


def test_a_pause_corrupts_without_the_fence(leaves_nothing):
    done = subprocess.run([*DRILL, "gc-pause", "--no-fence"], stdout=subprocess.PIPE)
    assert done.returncode == 1
    assert json.loads(done.stdout)["stale_writes_landed"] >= 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_interrupted_drill_leaves_nothing(number, engine, leaves_nothing):
    command = [*DRILL, "gc-pause", "--backend", "redis"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)) as drill:
        wait_for(lambda: engine.containers.list(filters={"status": "paused"}, sparse=True), 240)
        drill.send_signal(number)
    assert drill.returncode != 0


def test_a_missing_image_is_named(leaves_nothing):
    settings = os.environ | {"COORDINATOR_SERVICE_IMAGE": "absent"}
    done = subprocess.run([*DRILL, "crash"], env=settings, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no image 'absent'" in done.stderr


def leads(number):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(f"http://127.0.0.1:800{number}/leader", timeout=5).status


@pytest.mark.parametrize(("store", "port"), [("etcd", 2379), ("zookeeper", 2181)])
def test_a_compose_file_bills_through_the_loss_of_a_member_and_the_leader(store, port, engine):
    def compose(*words):
        program = os.environ.get("COMPOSE", "docker-compose")
        subprocess.run(
            [program, "-p", "example", "-f", COMPOSE / f"{store}.yaml", *words], check=True
        )

    def containers():
        ours = {"label": "com.docker.compose.project=example"}
        return [container.attrs for container in engine.containers.list(filters=ours)]

    def leader():
        leading = [number for number in (1, 2, 3) if leads(number)]
        return len(leading) == 1 and leading[0]

    try:
        compose("up", "--detach", "--no-build")
        wait_for(
            lambda: [c["State"]["Health"]["Status"] for c in containers()] == ["healthy"] * 7, 300
        )
        bindings = [b for c in containers() for b in c["HostConfig"]["PortBindings"].values()]
        assert [binding["HostIp"] for (binding,) in bindings] == ["127.0.0.1"] * 7

        url = f"{store}://{','.join(f'127.0.0.1:{n}{port}' for n in (1, 2, 3))}/example"
        database = "postgresql://postgres:example@127.0.0.1:15432/postgres"
        with Coordinator(url) as co, psycopg.connect(database, autocommit=True) as db:
            wait_for(lambda: invoices(db), 120)
            first = wait_for(leader, 120)
            old = co.observe("billing").leader()
            assert old.node.startswith(f"billing{first}")
            compose("kill", f"{store}1", f"billing{first}")
            wait_for(lambda: invoices(db)[-1][2] > old.token, 120)
            assert wait_for(leader, 120) != first
            compose("stop", "billing1", "billing2", "billing3")
            audit(db, period=10)
    finally:
        compose("down", "--volumes", "--timeout", "2")
