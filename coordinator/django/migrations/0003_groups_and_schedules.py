from coordinator.django._operations import SqlMigration, apply


class Migration(SqlMigration):
    dependencies = (("coordinator", "0002_once_for"),)
    operations = (apply("queue", "groups_and_schedules"),)
