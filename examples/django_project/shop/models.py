from django.db import models

import simplensq

PRICES = {"teapot": 30, "cup": 4}


class Order(models.Model):
    item = models.CharField(max_length=40)
    total = models.IntegerField(null=True)  # It is set when the order is invoiced.

    def set_total(self):
        if self.item not in PRICES:
            raise simplensq.Reject(f"we do not sell {self.item!r}")  # No retry can help.
        self.total = PRICES[self.item]
        self.save(update_fields=["total"])
