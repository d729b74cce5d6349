from django.db import models


class Order(models.Model):
    item = models.CharField(max_length=40)
    total = models.IntegerField(null=True)  # It is set when the order is invoiced.
