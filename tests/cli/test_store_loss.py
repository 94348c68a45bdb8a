"""What nodes and commands say when the store loses data, or fills up, under running nodes."""

import subprocess

import pytest
from prometheus_client import CollectorRegistry

from coordinator import Coordinator, metrics
from coordinator._servers import Etcd, Redis
from coordinator.fences import FileFence
from tests.support import wait_for


def etcdctl(etcd, *args, **options):
    command = ["etcdctl", "--endpoints", etcd.hosts(), *args]
    return subprocess.run(command, capture_output=True, timeout=60, **{"check": True, **options})


def restore(etcd, snapshot):
    (member,) = etcd.members
    member.kill()
    member.wipe()
    peer = f"http://127.0.0.1:{member.port_for('peer')}"
    where = [f"--data-dir={member.data}", f"--name={member.name}"]
    where += [f"--initial-cluster={member.name}={peer}", f"--initial-advertise-peer-urls={peer}"]
    etcdctl(etcd, "snapshot", "restore", snapshot, *where)
    etcd.start()


def counter(co, name):
    registry = CollectorRegistry()
    metrics.register(co, registry)
    return lambda: registry.get_sample_value(f"coordinator_{name}_total")


def logged(caplog, event):
    return [message for message in caplog.messages if message.startswith(event)]


@pytest.mark.parametrize("lost", ["tasks/billing/charge", "control/billing"])
def test_a_leader_notices_a_restore_that_its_lease_survives(
    lost, service, ask, namespace, tmp_path, caplog
):
    schedule = {"every": "200ms"} if lost.startswith("tasks") else {"cron": "0 0 29 2 *"}
    ran = []
    with Etcd() as etcd:
        url = etcd.url(namespace)
        co, election = service(url, "a", lambda e: e.task(name="charge", **schedule)(ran.append))
        rewinds, term = counter(co, "store_rewinds"), election.wait(30)
        wait_for(
            lambda: [t for t in ask("status", "--url", url)["elections"][0]["tasks"] if t["next"]]
        )
        etcdctl(etcd, "snapshot", "save", tmp_path / "snapshot")
        if "every" in schedule:
            count = len(ran)
            wait_for(lambda: len(ran) > count + 2)
        else:
            ask("pause", "billing", "--url", url)
            ask("trigger", "billing", "charge", "--wait", "--url", url)
        assert rewinds() == 0

        restore(etcd, tmp_path / "snapshot")
        (said,) = wait_for(lambda: logged(caplog, "store went back"))
        assert "slots may run again" in said and "stop the nodes" in said
        assert lost in said or "every" in schedule
        assert rewinds() == 1 and term.active
        co.stop()


def test_history_stays_in_order_when_tokens_start_again(service, ask, namespace, caplog):
    with Etcd() as etcd:
        url = etcd.url(namespace)
        co, election = service(url, "a", ttl=3)
        for _ in range(5):
            election.wait(30)
            election.resign()
        old = election.wait(30)
        etcd.kill()
        etcd.wipe()
        etcd.start()
        wait_for(lambda: not old.active)
        new = election.wait(30)
        assert new.token < old.token

        def tokens():
            return [term["token"] for term in ask("history", "billing", "--url", url)["terms"]]

        wait_for(lambda: {old.token, new.token} <= set(tokens()))
        assert tokens()[-2:] == [old.token, new.token]
        co.stop()
        assert len(logged(caplog, "store went back")) == 1


def test_status_and_doctor_say_that_a_fence_blocks_a_wiped_store(
    service, cli, ask, namespace, tmp_path, monkeypatch, caplog
):
    with Etcd() as etcd:
        monkeypatch.setenv("COORDINATOR_URL", url := etcd.url(namespace))
        nodes = [service(url, node, fences=[FileFence(tmp_path)], ttl=4) for node in "ab"]
        old = nodes[0][1].wait(30)
        assert ask("status")["elections"][0]["blocked"] is None
        etcd.kill()
        etcd.wipe()
        etcd.start()
        wait_for(lambda: "token-floor" in caplog.text)

        status, doctor = cli("status"), cli("doctor")
        assert "billing: blocked by a fence" in status.out and "no candidates" not in status.out
        assert doctor.code == 1 and "start its candidates" not in doctor.out
        assert all("coordinator token-floor billing" in said.out for said in (status, doctor))
        blocked = ask("status")["elections"][0]["blocked"]
        assert blocked["fence"] == "FileFence" and blocked["token"] >= old.token

        ask("token-floor", "billing", "--fence", f"file://{tmp_path}")
        assert ask("status")["elections"][0]["blocked"] is None
        wait_for(lambda: any(election.is_leader for _, election in nodes))
        for co, _ in nodes:
            co.stop()
        assert ask("status")["elections"][0]["blocked"] is None


def test_a_term_that_begins_ends_the_report_of_a_block(service, ask, namespace, tmp_path, caplog):
    fences, url = [FileFence(tmp_path)], f"sqlite:///{tmp_path}/new.db"
    service(f"sqlite:///{tmp_path}/old.db", "old", fences=fences)[1].wait(30)
    refused, _ = service(url, "refused", fences=fences)
    wait_for(lambda: "token-floor" in caplog.text)
    refused.stop()

    def blocked():
        return ask("status", "--url", url)["elections"][0]["blocked"]

    assert blocked()
    unfenced, election = service(url, "unfenced", lambda e: e.task(name="t", every="1h")(id))
    election.wait(30)
    ask("trigger", "billing", "t", "--wait", "--url", url)
    unfenced.stop()
    assert blocked() is None


def fill_etcd(etcd):
    def refused():
        return etcdctl(etcd, "put", "filler", input=b"x" * 500_000, check=False).returncode

    wait_for(refused)


def fill_redis(redis):
    command = ["redis-cli", "-p", str(redis.members[0].port), "config", "set", "maxmemory", "1"]
    subprocess.run(command, check=True, timeout=60, capture_output=True)


@pytest.mark.parametrize(
    ("make", "fill", "cause"),
    [
        (lambda: Etcd(flags=["--quota-backend-bytes=2000000"]), fill_etcd, "space"),
        (Redis, fill_redis, "memory"),
    ],
    ids=["etcd", "redis"],
)
def test_a_full_store_is_named_once_and_counted_each_time(make, fill, cause, namespace, caplog):
    ran = []
    with make() as server, Coordinator(server.url(namespace), ttl=4, drain=0) as co:
        failures = counter(co, "store_write_failures")
        co.election("billing").task(name="charge", every="200ms")(ran.append)
        wait_for(lambda: ran)
        assert failures() == 0
        fill(server)
        wait_for(lambda: failures() >= 4)
    (said,) = logged(caplog, "store write failed")
    assert cause in said.lower().replace("namespace", "")


def test_a_store_that_stays_full_is_named_again(namespace, caplog, monkeypatch):
    monkeypatch.setattr("coordinator._runtime.background.COMPLAIN_EVERY", 0.5)
    ran = []
    with Redis() as server, Coordinator(server.url(namespace), ttl=4, drain=0) as co:
        co.election("billing").task(name="charge", every="200ms")(ran.append)
        wait_for(lambda: ran)
        fill_redis(server)
        wait_for(lambda: len(logged(caplog, "store write failed")) >= 2)
