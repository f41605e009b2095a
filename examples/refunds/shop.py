"""A shop's own Celery app. It knows nothing of Chordal."""

import os

from celery import Celery

app = Celery("shop", broker=os.environ["SHOP_BROKER_URL"], backend=os.environ["SHOP_BROKER_URL"])

PAID = {("acme", "A1"): 120_000, ("acme", "A2"): 2_500, ("globex", "G1"): 4_000}
REFUNDS = {}  # In memory, so the worker runs with --pool solo.


@app.task
def lookup(tenant, order):
    if (tenant, order) not in PAID:
        raise LookupError(f"there is no order {order}")
    refunded = sum(REFUNDS.get((tenant, order), {}).values())
    return {"paid": PAID[tenant, order], "refunded": refunded}


@app.task
def refund(tenant, order, cents, key):
    found, done = lookup(tenant, order), REFUNDS.setdefault((tenant, order), {})
    if key not in done and not 0 < cents <= found["paid"] - found["refunded"]:
        raise ValueError(f"{cents} cents can't be refunded")
    done[key] = cents
    return f"refunded {cents} cents of {order}"
