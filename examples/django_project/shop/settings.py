"""It uses SQLite, or PostgreSQL if PGDATABASE is set. That needs the package psycopg."""

import os

SECRET_KEY = os.environ["SECRET_KEY"]
ALLOWED_HOSTS = ["127.0.0.1", "testserver"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

if name := os.environ.get("PGDATABASE"):
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name}
else:
    name = os.environ.get("SQLITE_FILE", "shop.sqlite3")
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": name}

# A connection is used for many jobs, and is checked before each.
DATABASES = {"default": {**database, "CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}}
