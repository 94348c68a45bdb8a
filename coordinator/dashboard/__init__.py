"""Web pages for operators, as an ASGI app. It is a client of `coordinator.admin` like any other."""

from coordinator.dashboard._app import create_app

__all__ = ["create_app"]
