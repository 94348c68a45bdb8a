"""Django in the tests' own process, with one model, on whichever database a test names."""

from contextlib import contextmanager, suppress

import django
from django.conf import settings
from django.db import connections, models
from sqlalchemy import make_url

if not settings.configured:
    settings.configure(USE_TZ=True, TIME_ZONE="UTC")
django.setup()


class Entry(models.Model):
    id = models.AutoField(primary_key=True)
    note = models.TextField(unique=True)

    class Meta:
        app_label, db_table = "tests", "entry"


def add(note):
    return Entry.objects.create(note=note).note


@contextmanager
def alias(url, name="default", **extra):
    url = make_url(url)
    kind = url.get_backend_name()
    if kind == "mysql":
        import pymysql

        pymysql.install_as_MySQLdb()
        extra.setdefault("OPTIONS", {"ssl_disabled": True})
    given = {
        "ENGINE": f"django.db.backends.{kind.replace('sqlite', 'sqlite3')}",
        "NAME": url.database,
        "USER": url.username or "",
        "PASSWORD": url.password or "",
        "HOST": url.host or "",
        "PORT": url.port or "",
        **extra,
    }
    before = dict(connections.settings)
    connections.settings[name] = connections.configure_settings({"default": given})["default"]
    with suppress(AttributeError):
        del connections[name]
    try:
        yield
    finally:
        connections[name].close()
        if "pool" in given.get("OPTIONS", ()):
            connections[name].close_pool()
        del connections[name], connections.settings[name]
        connections.settings.update(before)
