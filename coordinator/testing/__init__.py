"""Test your own tasks and failover in milliseconds, with a manual clock and faults on demand.

Authors of back ends want `coordinator.testing.conformance`.
"""

from coordinator.testing._cluster import Cluster
from coordinator.testing._run import run

__all__ = ["Cluster", "run"]
