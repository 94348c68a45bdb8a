"""The contract of `coordinator.backend`, as tests that any back end can inherit.

    class TestMyStore(Conformance):
        @pytest.fixture
        def store_at(self):
            return lambda namespace: f"mystore://127.0.0.1:7000/{namespace}"

The fixture gives a function from a namespace to its URL, or to a new `Backend` on it. The suite
makes up the namespaces, and erases them afterwards. It needs pytest, and no plug-in.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}._{part}" for part in ("leases", "network", "records", "watches"))
)

from coordinator.testing.conformance._leases import Leases, Tickets  # noqa: E402
from coordinator.testing.conformance._network import Network  # noqa: E402
from coordinator.testing.conformance._records import Connections, Records  # noqa: E402
from coordinator.testing.conformance._watches import Watches  # noqa: E402

__all__ = ["Conformance", "NetworkConformance"]


class Conformance(Leases, Tickets, Records, Watches, Connections):
    """What every back end must pass."""


class NetworkConformance(Conformance, Network):
    """That, and how to fail, for a store whose URL names each host and port."""
