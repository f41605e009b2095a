celery:
  lookup_order: &shop
    task: shop.lookup
    queue: shop
    broker: ${SHOP_BROKER_URL}
    description: Find an order, with what was paid and what has been refunded.
    effect: read
    input: "order: str"
    bind: {tenant: tenant}
  refund:
    <<: *shop
    task: shop.refund
    description: Refund all or part of an order.
    effect: external
    input: "order: str, cents: int"
    bind: {tenant: tenant, key: call_id}
    ask: total.cents > 5000

agents:
  refunds:
    description: Handles requests for refunds.
    system: Look the order up, refund no more than was paid, and tell the customer the outcome.
    capabilities: [lookup_order, refund]
    only: [lookup_order, refund]

policy:
  hold_seconds: 86400
