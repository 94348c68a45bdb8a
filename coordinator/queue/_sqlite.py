"""The queue on SQLite. Its one write lock makes each block of statements atomic."""

from pathlib import Path

from coordinator._sql.schema import MIGRATIONS
from coordinator.queue._tables import MIGRATION, Tables


class SqliteTables(Tables):
    greatest = "max"

    def is_home(self) -> bool:
        file = self.db.send(self.conn, "SELECT file FROM pragma_database_list WHERE name = 'main'")
        return bool(file) and Path(file).resolve() == self.db.file_of(self.db.engine.url)

    def join(self) -> None:
        # No other connection can write while the caller's transaction is open, so this one must.
        # A rollback undoes that, so nothing is remembered.
        self.db.install(self.conn, "queue")
        self.migrated = self.db.has_table(self.conn, "coordinator_schedule")

    def require_migration(self, feature: str) -> None:
        if self.migrated:
            return
        # The driver begins no transaction for DDL. A savepoint does, or else joins the open one.
        self.execute("SAVEPOINT coordinator_migration")
        try:
            self.execute("DELETE FROM coordinator_format WHERE false")  # Takes the write lock.
            if not self.db.has_table(self.conn, "coordinator_schedule"):
                self.db.apply(self.conn, next(m for m in MIGRATIONS if m.name == MIGRATION))
        except BaseException:
            self.execute("ROLLBACK TO coordinator_migration")
            raise
        finally:
            self.execute("RELEASE coordinator_migration")
        self.migrated = True
