import os
from urllib.parse import unquote, urlsplit

INSTALLED_APPS = ["coordinator.django", "shop"]
COORDINATOR = {"TASKS": "shop.tasks.define"}  # The store is named by COORDINATOR_URL.

url = urlsplit(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
if url.scheme == "mysql":
    import pymysql

    pymysql.install_as_MySQLdb()

DATABASES = {
    "default": {
        "ENGINE": f"django.db.backends.{url.scheme.replace('sqlite', 'sqlite3')}",
        "NAME": unquote(url.path[1:]),
        "USER": unquote(url.username or ""),
        "PASSWORD": unquote(url.password or ""),
        "HOST": url.hostname or "",
        "PORT": url.port or "",
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = True
TIME_ZONE = "UTC"
