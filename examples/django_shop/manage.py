"""A Django shop that bills on one node at a time. Start it in two terminals, and freeze one:

export COORDINATOR_URL=sqlite:///store.db DATABASE_URL=postgresql://localhost/shop
python manage.py migrate && python manage.py loaddata customers
python manage.py runcoordinator

`coordinator trigger billing invoice` bills now, and `python manage.py audit` checks the books.
SHOP_UNFENCED=1 leaves the fence out, to see what a frozen leader then does.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
