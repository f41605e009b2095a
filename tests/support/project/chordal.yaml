capabilities: [sample_tools]
agents:
  clerk: {system: You are a clerk., capabilities: [add, refund], limits: {turns: 3}}
models:
  priced: {price: {input: 1000, output: 1000}}
  small: {context: 2000}
policy:
  allow: [send_mail]
  ask: [read_salary]
  deny: ["drop_*"]
