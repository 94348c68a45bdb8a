"""A drill removes all that is its own, nothing else, and owns up to its own troubles."""

import errno
import signal
import tempfile
from contextlib import closing, suppress

import pytest

from coordinator import ConfigError, Coordinator, Unavailable
from coordinator._address import Address
from coordinator._drills import access
from coordinator._drills.bank import Bank
from coordinator._drills.local import LocalDeployment
from coordinator._drills.plan import Plan, run_drill
from coordinator._drills.scenarios import SCENARIOS


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_does_not_cut_the_clearing_up_short(tmp_path, monkeypatch, ctrl_c):
    def erase(url, real=access.erase):
        with suppress(KeyboardInterrupt):
            ctrl_c()
            real(url)

    monkeypatch.setattr(access, "erase", erase)
    deployment = LocalDeployment("sqlite", f"sqlite:///{tmp_path}/own.db", ())
    with deployment, Coordinator(deployment.url) as co:
        co.state.put("key", 1)
    with Coordinator(deployment.url) as co:
        assert co.state.get("key") is None
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()


def test_a_back_end_that_would_stay_in_the_operators_namespace_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Address, "namespace", lambda address, in_path: "prod")
    with pytest.raises(ConfigError, match="a namespace of its own"):
        LocalDeployment("sqlite", f"sqlite:///{tmp_path}/own.db", ())


def test_a_full_disk_is_not_a_broken_promise():
    class FullDisk(LocalDeployment):
        def launch(self, node, ttl, fenced):
            raise OSError(errno.ENOSPC, "No space left on device")

    deployment = FullDisk("sqlite", None, ())
    with pytest.raises(Unavailable, match=r"could not go on.*No space"):
        run_drill(Plan(SCENARIOS["crash"], ttl=2), deployment, print)
    assert not deployment.folder.exists()


def test_the_temporary_folder_may_have_any_name(tmp_path, monkeypatch):
    (folder := tmp_path / "my café").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with LocalDeployment("sqlite", None, ()) as deployment, closing(Bank(deployment.bank)) as bank:
        bank.create()
        with deployment.outside_transactions():
            assert (deployment.folder / "bank.db").stat().st_size
