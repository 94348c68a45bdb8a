"""The Django app: our tables as migrations, and a project's tasks from its settings."""

from coordinator.django._settings import from_settings

__all__ = ["from_settings"]
