"""Use the files of an installed package that are not Python: templates, styles and SQL."""

import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection

settings.configure(
    INSTALLED_APPS=["coordinator.django"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
)
django.setup()
call_command("migrate", verbosity=0)
assert {"coordinator_fence", "coordinator_schedule"} <= {*connection.introspection.table_names()}

command = [Path(sys.executable).with_name("coordinator"), "dashboard", "--url", "memory://"]
with subprocess.Popen([*command, "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE) as dashboard:
    try:
        address = dashboard.stdout.readline().split()[-1].decode()
        for path, words in (("", b"needs attention"), ("static/dashboard.css", b".lane")):
            assert words in urlopen(address + path, timeout=60).read(), path
    finally:
        dashboard.terminate()
print("The Django migrations and the dashboard work")
