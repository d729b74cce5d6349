from django.db import transaction
from django.http import HttpResponseBadRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.jobs import place_order


@require_POST
@transaction.atomic
def orders(request):
    if not (item := request.POST.get("item")):
        return HttpResponseBadRequest("item is missing")
    return JsonResponse({"id": place_order(item).id}, status=201)


urlpatterns = [path("orders", orders)]
