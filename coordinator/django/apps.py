from django.apps import AppConfig

from coordinator import fences


class CoordinatorConfig(AppConfig):  # type: ignore[misc]
    name = "coordinator.django"
    label = "coordinator"

    def ready(self) -> None:
        # Loaded before any thread connects, so that it sees every connection.
        fences.DjangoFence  # noqa: B018
