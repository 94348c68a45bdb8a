from coordinator.django._operations import SqlMigration, apply


class Migration(SqlMigration):
    dependencies = (("coordinator", "0001_step_failures"),)
    operations = (apply("fence", "once_for"),)
