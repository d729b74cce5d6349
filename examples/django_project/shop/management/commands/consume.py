import django
from django.core.management import BaseCommand

import simplensq
from shop.jobs import invoice, nsq


class Command(BaseCommand):
    help = "Invoice orders until SIGTERM."

    def add_arguments(self, parser):
        parser.add_argument("--workers", type=int, default=1, help="use this many threads")
        parser.add_argument("--processes", type=int, help="use this many processes instead")
        parser.add_argument("--max-attempts", type=int, default=20, help="20 take about an hour")

    def handle(self, *args, workers, processes, max_attempts, **options):
        dead = simplensq.DeadLetterTopic("orders.dead")
        orders = nsq.subscribe("orders", "invoices", max_attempts=max_attempts, dead_letter=dead)
        with orders:
            if processes:
                # A new process must set Django up before it can import the handler's models.
                orders.run(invoice, processes=processes, time_limit=60, initializer=django.setup)
            else:
                orders.run(invoice, workers=workers)
