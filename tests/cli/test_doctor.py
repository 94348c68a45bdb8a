import json
import time

import pytest

from coordinator._cli import operating
from coordinator._servers import Etcd, Relay
from tests.support.stores import connect, on_a_loop

one_store = pytest.mark.parametrize("store", ["etcd"], indirect=True)


@pytest.fixture
def doctor(cli):
    def run(*args, code=0):
        result = cli("doctor", *args, "--json")
        findings = json.loads(result.out)["findings"]
        assert result.code == code, findings
        assert all(finding["advice"] for finding in findings if finding["level"] != "ok")
        return findings

    return run


def said(findings, check, level):
    return " ".join(f["detail"] for f in findings if (f["check"], f["level"]) == (check, level))


def test_a_sound_cluster_passes_and_is_left_as_it_was(url, service, doctor, ask):
    term = service(url, "a")[1].wait(30)
    service(url, "b")
    before = ask("status")
    findings = doctor()
    assert all(said(findings, check, "ok") for check in ("reachability", "write", "ttl"))
    assert "2 node(s)" in said(findings, "clocks", "ok")

    @on_a_loop
    async def nothing_is_left():
        store = connect(url)
        for folder in ("doctor", "probe", "probe-replies"):
            assert await store.read(folder) == []

    nothing_is_left()
    assert term.active and ask("status") == before


@one_store
def test_skew_twins_and_a_clamped_ttl(url, service, doctor, cli, monkeypatch):
    service(url, "twin")
    assert "only one" in said(doctor(), "candidates", "warning")
    service(url, "twin")
    ahead, _ = service(url, "fast")
    monkeypatch.setattr(ahead._runtime, "wall", lambda: time.time() + 100)
    findings = doctor("--ttl", "1s")
    assert "clock of fast is at least" in said(findings, "clocks", "warning")
    assert "twin" in said(findings, "candidates", "warning")
    assert "asked for 1s and was granted 2s" in said(findings, "ttl", "warning")
    assert "-> run NTP" in cli("doctor").out


@one_store
def test_a_candidate_that_is_cut_off_is_named(url, service, doctor, etcd, namespace):
    with etcd.relay() as relay:
        service(etcd.url(namespace, via=relay), "island")
        relay.cut()
        findings = doctor()
        relay.heal()
    assert "island" in said(findings, "answers", "warning")


def test_a_lost_quorum_is_an_error(doctor, monkeypatch):
    monkeypatch.setattr(operating, "LIMIT", 4)
    with Etcd(3) as cluster:
        for member in cluster.members[1:]:
            member.kill()
        findings = doctor("--url", cluster.url(), code=1)
    assert cluster.members[0].endpoint in said(findings, "reachability", "error")
    assert said(findings, "quorum", "error")


def test_a_store_that_reads_but_cannot_write_is_an_error(doctor):
    with Etcd(flags=["--quota-backend-bytes=1"]) as full:
        findings = doctor("--url", full.url(), code=1)
    assert said(findings, "reachability", "ok") and said(findings, "write", "error")


@pytest.mark.parametrize("cluster", ["etcd_cluster", "zookeeper_cluster"])
def test_one_silent_member_is_a_warning_and_status_still_answers(
    cluster, request, namespace, doctor, ask, monkeypatch
):
    monkeypatch.setattr(operating, "LIMIT", 30)
    cluster = request.getfixturevalue(cluster)
    with Relay(cluster.members[0].port) as relay:
        relay.cut()
        silent = f"127.0.0.1:{relay.port}"
        url = cluster.url(namespace).replace(cluster.members[0].endpoint, silent)
        assert ask("status", "--url", url)["elections"] == []
        findings = doctor("--url", url)
    assert any(f["level"] == "warning" and silent in f["check"] + f["detail"] for f in findings)
