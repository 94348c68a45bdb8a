"""Prometheus metrics and health checks for a `Coordinator`, sync or asyncio."""

from itertools import chain
from typing import TYPE_CHECKING, Any

from coordinator._api.coordinators import BaseCoordinator
from coordinator._errors import ConfigError, how_to_install
from coordinator._model import check_name
from coordinator._tasks.health import TaskHealth

try:
    from prometheus_client import REGISTRY, CollectorRegistry, ProcessCollector
except ImportError:
    raise ConfigError(
        f"metrics and --listen need prometheus-client: {how_to_install('prometheus')}"
    ) from None

from coordinator.metrics._collector import EngineCollector
from coordinator.metrics._depths import QueueCollector
from coordinator.metrics._http import MetricsServer, Server

if TYPE_CHECKING:
    from coordinator.queue import QueueAdmin

__all__ = ["Server", "register", "register_queues", "serve", "serve_queues"]


def register(
    coordinator: BaseCoordinator[Any], registry: CollectorRegistry = REGISTRY
) -> EngineCollector:
    """Add the coordinator's metrics to a registry. `registry.unregister` takes the result."""
    engine, client = coordinator._engine, coordinator._client

    def tasks() -> dict[str, list[TaskHealth]]:
        with coordinator._lock:
            elections = list(chain(coordinator._elections.values(), *coordinator._shards.values()))
        return {each.name: each._scheduler.health() for each in elections if each._scheduler}

    collector = EngineCollector(engine.candidates, engine.keeper, tasks, client.runtime.wall)
    try:
        registry.register(collector)
    except ValueError:
        raise ConfigError(
            "this registry already has a coordinator's metrics: unregister those, or give each "
            "coordinator a registry of its own"
        ) from None
    client.events.listeners.append(collector.hear)
    return collector


def serve(coordinator: BaseCoordinator[Any], address: str) -> Server:
    """Serve /metrics, /healthz, /readyz and /leader on `HOST:PORT`, from a thread, until closed."""
    registry = CollectorRegistry()
    server = Server(coordinator, registry, address)
    ProcessCollector(registry=registry)
    register(coordinator, registry)
    return server


def register_queues(
    admin: "QueueAdmin", registry: CollectorRegistry = REGISTRY, *, name: str | None = None
) -> QueueCollector:
    """Add the metrics of a database's queues, or of the one with this `name`, to a registry."""
    collector = QueueCollector(admin, None if name is None else check_name(name, "queue"))
    try:
        registry.register(collector)
    except ValueError:
        raise ConfigError(
            "this registry already has queue metrics: register once, without `name`, for all the "
            "queues of a database"
        ) from None
    return collector


def serve_queues(admin: "QueueAdmin", address: str, *, name: str | None = None) -> MetricsServer:
    """Serve those metrics at /metrics on `HOST:PORT`, from a thread, until closed."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    register_queues(admin, registry, name=name)
    return MetricsServer(registry, address)
