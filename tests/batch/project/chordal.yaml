models:
  scripted: {price: {input: 0, output: 2000}}  # A cent a request.
  dear: {price: {input: 100, output: 0}}
  local: {}
agents:
  triage: {input: "ticket: str, amount: float = 0", output: "label: str", search: 0}
  reader: {input: "ticket: str", output: "label: str", capabilities: [read_file], limits: {turns: 4}}
