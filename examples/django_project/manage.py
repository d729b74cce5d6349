"""A Django site that takes orders, and a worker that invoices them.

export NSQD_TCP_ADDRESSES=127.0.0.1:4150 SECRET_KEY=choose-one
python manage.py migrate
python manage.py runserver
python manage.py consume --processes=2
curl -d item=teapot http://127.0.0.1:8000/orders
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
