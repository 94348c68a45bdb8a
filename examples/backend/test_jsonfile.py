import pytest

from coordinator import Coordinator
from coordinator.testing import conformance


class TestJsonFile(conformance.Conformance):
    @pytest.fixture
    def store_at(self, tmp_path):
        return lambda namespace: f"jsonfile://{tmp_path}?namespace={namespace}"


def test_a_coordinator_finds_it_by_its_scheme(tmp_path):
    with Coordinator(f"jsonfile://{tmp_path}") as a, Coordinator(f"jsonfile://{tmp_path}") as b:
        first = a.election("billing").wait(30)
        standby = b.election("billing")
        a.stop()
        assert standby.wait(30).token > first.token
