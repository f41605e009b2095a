capabilities: [shop.probes, shop.sdk_agents]
wrapper: shop.wrapper:as_tenant
agents:
  counting: {hooks: [shop.probes:Counting], search: 0}
  hooked: {hooks: [shop.probes:Everywhere, check: {function: shop.probes:verdict}], capabilities: [guarded]}
  function: {evaluator: shop.probes:evaluator}
  rented: {model: rented, search: 0}
  prober: {capabilities: [session, session_async, session_thread, write]}
models:
  rented: {model: scripted, token_provider: shop.probes:token}
policy:
  allow: [write, hang_up]
  approvers: {guarded: {function: shop.probes:approvers}}
