"""Each of the app's migrations applies one of the shipped SQL files, unless a node has already."""

from typing import Any

from django.db import migrations

from coordinator._errors import ConfigError
from coordinator.fences import DjangoFence


class SqlMigration(migrations.Migration):  # type: ignore[misc]
    atomic = False  # The files are run on a connection of the fence's own.


def apply(part: str, migration: str | None = None) -> Any:
    """Reversing it does nothing: without the tables, stale writes and repeated steps could land."""

    def forwards(_: Any, schema_editor: Any) -> None:
        try:
            fence = DjangoFence(schema_editor.connection.alias)
        except ConfigError:
            return  # No fence can be made on this alias, such as a test's SQLite in memory.
        fence._migrate(part, migration)

    return migrations.RunPython(forwards, migrations.RunPython.noop)
