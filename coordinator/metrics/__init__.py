"""Prometheus metrics and health checks for a `Coordinator`, sync or asyncio."""

from typing import Any

from coordinator._errors import ConfigError
from coordinator._faces.coordinators import BaseCoordinator

try:
    from prometheus_client import REGISTRY, CollectorRegistry, ProcessCollector
except ImportError:
    raise ConfigError(
        "metrics and --listen need prometheus-client: pip install 'fenced-coordinator[prometheus]'"
    ) from None

from coordinator.metrics._collector import EngineCollector
from coordinator.metrics._server import Server

__all__ = ["Server", "register", "serve"]


def register(
    coordinator: BaseCoordinator[Any], registry: CollectorRegistry = REGISTRY
) -> EngineCollector:
    """Add the coordinator's metrics to a registry. `registry.unregister` takes the result."""
    collector = EngineCollector(coordinator._engine)
    try:
        registry.register(collector)
    except ValueError:
        raise ConfigError(
            "this registry already has a coordinator's metrics: unregister those, or give each "
            "coordinator a registry of its own"
        ) from None
    coordinator._engine.events.listeners.append(collector.hear)
    return collector


def serve(coordinator: BaseCoordinator[Any], address: str) -> Server:
    """Serve /metrics, /healthz and /leader on `HOST:PORT`, in the background, until closed."""
    registry = CollectorRegistry()
    server = Server(coordinator, registry, address)
    ProcessCollector(registry=registry)
    register(coordinator, registry)
    return server
