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
    *(f"{__name__}._{part}_cases" for part in ("lease", "network", "record", "watch"))
)

from coordinator.testing.conformance._lease_cases import LeaseCases, TicketCases  # noqa: E402
from coordinator.testing.conformance._network_cases import NetworkCases  # noqa: E402
from coordinator.testing.conformance._record_cases import ConnectionCases, RecordCases  # noqa: E402
from coordinator.testing.conformance._watch_cases import WatchCases  # noqa: E402

__all__ = ["Conformance", "NetworkConformance"]


class Conformance(LeaseCases, TicketCases, RecordCases, WatchCases, ConnectionCases):
    """What every back end must pass."""


class NetworkConformance(Conformance, NetworkCases):
    """That, and how to fail, for a store whose URL names each host and port."""
