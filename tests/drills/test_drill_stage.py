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
from coordinator._drills.local import LocalStage
from coordinator._drills.play import Plan, play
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
    stage = LocalStage("sqlite", f"sqlite:///{tmp_path}/own.db", ())
    with stage, Coordinator(stage.url) as co:
        co.state.put("key", 1)
    with Coordinator(stage.url) as co:
        assert co.state.get("key") is None
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()


def test_a_back_end_that_would_stay_in_the_operators_namespace_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Address, "namespace", lambda address, in_path: "prod")
    with pytest.raises(ConfigError, match="a namespace of its own"):
        LocalStage("sqlite", f"sqlite:///{tmp_path}/own.db", ())


def test_a_full_disk_is_not_a_broken_promise():
    class FullDisk(LocalStage):
        def launch(self, node, ttl, fenced):
            raise OSError(errno.ENOSPC, "No space left on device")

    stage = FullDisk("sqlite", None, ())
    with pytest.raises(Unavailable, match=r"could not go on.*No space"):
        play(Plan(SCENARIOS["crash"], ttl=2), stage, print)
    assert not stage.folder.exists()


def test_the_temporary_folder_may_have_any_name(tmp_path, monkeypatch):
    (folder := tmp_path / "my café").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with LocalStage("sqlite", None, ()) as stage, closing(Bank(stage.bank)) as bank:
        bank.create()
        with stage.outside_transactions():
            assert (stage.folder / "bank.db").stat().st_size
