"""Test your own failover in milliseconds, with a manual clock and faults on demand.

Authors of back ends want `coordinator.testing.conformance`.
"""

from coordinator.testing._cluster import Cluster

__all__ = ["Cluster"]
