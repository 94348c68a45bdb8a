from coordinator.django._operations import SqlMigration, apply


class Migration(SqlMigration):
    operations = (apply("fence"), apply("queue"))
