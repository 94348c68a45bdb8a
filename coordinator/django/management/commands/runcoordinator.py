import logging
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from coordinator._errors import CoordinatorError
from coordinator.django import from_settings


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run the project's tasks whenever this process leads, until SIGTERM or Ctrl-C."

    def handle(self, *_: Any, verbosity: int, **__: Any) -> None:
        log = logging.getLogger("coordinator")
        if not log.hasHandlers():  # LOGGING says nothing about it.
            log.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            log.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
        try:
            coordinator = from_settings()
            connections.close_all()  # This thread has no more use for its own.
            coordinator.run()
        except CoordinatorError as error:
            raise CommandError(error) from error
