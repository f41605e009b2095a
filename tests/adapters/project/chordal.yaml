capabilities: [sdk_agents, guarded_agents]
models:
  scripted: {price: {input: 1000, output: 1000}}
policy:
  allow: [pay, sign, touch, checked]
