"""What the queue does for a Django project. It imports Django only if the project has."""

import sys
from contextlib import AbstractContextManager, nullcontext

from coordinator._sql.statements import Borrowed


def django_connection(tx: object) -> tuple[Borrowed, str, AbstractContextManager[object]] | None:
    """Django's connection, its dialect, and a block that is atomic even in its autocommit."""
    if "django.db" not in sys.modules:
        return None
    from django.db import connection, connections, transaction
    from django.db.backends.base.base import BaseDatabaseWrapper

    conn = connections["default"] if tx is connection else tx
    if not isinstance(conn, BaseDatabaseWrapper):
        return None
    atomic = nullcontext() if conn.in_atomic_block else transaction.atomic(conn.alias)
    return conn, conn.vendor, atomic


def close_old_django_connections() -> None:
    """As after a request. Or else a thread would keep a connection that a restart has broken."""
    if "django.db" in sys.modules:
        from django.conf import settings
        from django.db import close_old_connections

        if settings.configured:
            close_old_connections()
