"""The ORM shop's nodes, for the sweep."""

import os

from sqlalchemy import create_engine

from coordinator.fences import SqlFence
from examples.orm_shop import bill
from tests.support.sweep import serve


def build(url):
    engine = create_engine(url)
    engine.connect().close()  # So that the run's requests are its statements, and not its login.
    fences = [SqlFence(engine, implicit=True)] if os.environ["FENCED"] else []
    return fences, lambda run: bill(engine, "2026-01")


if __name__ == "__main__":
    serve(build)
