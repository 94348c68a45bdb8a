"""Our tables in a user's database: the parts that create them, and the migrations that add to them.

A part's file never changes. A migration only adds what earlier releases can ignore, so the format
stays as it is, and whatever worked without the migration goes on working where it is missing.
"""

from dataclasses import dataclass
from importlib.resources import files

FORMAT = 1
PARTS = {"base": "coordinator_run", "fence": "coordinator_fence", "queue": "coordinator_message"}
"""The files in ddl/DIALECT/, each with the table which shows that it has been applied."""
APPLIED = "coordinator_migration"
"""The names of the applied migrations. Each file ends by adding its own, whoever runs it."""


@dataclass(frozen=True, slots=True)
class Migration:
    number: int
    name: str
    part: str
    tables: tuple[str, ...] = ()
    """Those that it creates, on which a role needs grants."""

    @property
    def file(self) -> str:
        return f"migrations/{self.number:04}_{self.name}"


MIGRATIONS = (
    Migration(1, "step_failures", "base", ("coordinator_step_failure",)),
    Migration(2, "once_for", "fence", ("coordinator_once",)),
    Migration(
        3, "groups_and_schedules", "queue", ("coordinator_group_change", "coordinator_schedule")
    ),
)
"""In order. Each may rely on the earlier ones of its own part, and of the base."""


def script(dialect: str, file: str) -> str:
    return files("coordinator").joinpath(f"fences/ddl/{dialect}/{file}.sql").read_text("utf-8")


def path(dialect: str, file: str) -> str:
    return f"coordinator/fences/ddl/{dialect}/{file}.sql"
