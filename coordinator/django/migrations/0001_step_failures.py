from coordinator.django._operations import SqlMigration, apply


class Migration(SqlMigration):
    dependencies = (("coordinator", "0000_tables"),)
    operations = (apply("fence", "step_failures"),)
