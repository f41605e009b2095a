models:
  scripted: {price: {input: 1000, output: 0}}  # A cent a request.
  local: {}
agents:
  triage: {input: "ticket: str, amount: float = 0", output: "label: str", search: 0}
  reader: {input: "ticket: str", output: "label: str", capabilities: [read_file], limits: {turns: 4}}
